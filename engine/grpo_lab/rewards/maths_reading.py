"""Finding the one expression that a text gives as its answer, whole, and as LaTeX."""

import re
from decimal import Decimal
from typing import NamedTuple
from unicodedata import normalize

from grpo_lab.rewards.answers import PLAIN_CHARACTERS
from grpo_lab.rewards.extraction import IS_WRONG, NOT, OR, offers_both

CONTEXT = 80  # characters on each side of an expression that say how it is meant
SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "\u222a": r"\cup ", "\u00a0": " ", "\u202f": " "}
    | dict.fromkeys("€£¥₹°", "")
)
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}
# Each is one unit's spellings. Other words after a number are taken for what it counts.
UNITS = [
    *("mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "m|met(?:er|re)s?", "km|kilomet(?:er|re)s?"),
    *("inch|inches", "ft|foot|feet", "yd|yards?", "mi|miles?"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "lbs?|pounds?", "oz|ounces?"),
    *("m[lL]|millilit(?:er|re)s?", "[lL]|lit(?:er|re)s?"),
    *("N|newtons?", "J|joules?", "W|watts?", "V|volts?"),
    *("s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?"),
    *("dollars?", "cents?"),
]
FUNCTIONS = r"(?:sqrt|pi|sin|cos|tan|cot|log|ln|exp)"

NUMBER = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+\}"
BRACKETS = r"[(\[](?:\\[A-Za-z]++|(?![A-Za-z]{2})[ -'*-Z^-~]|\([^()\n]*+\))++[)\]]"
VARIABLE = r"(?<![A-Za-z'])[A-Za-z](?![A-Za-z'])"
COMMAND = r"\\(?!boxed|fbox|text|quad)[A-Za-z]++"
ATOM = rf"(?:{NUMBER}|{COMMAND}(?: (?=[\d\\]|{VARIABLE}))?|{VARIABLE}|(?<=[\w}}^]){BRACES}|{BRACKETS}|\^(?={{))"
TERM = rf"(?:\d+ (?=\d+/\d|\\frac))?{ATOM}++(?:!(?=[ ]?[-+*/=]))?(?: ?\\?%)?"
SIGN = r"(?:[-+*/^=_]|[<>]=?|\\(?:times|cdot|div|pm|cup|approx|[lgn]eq?)\b)"
OPERATOR = rf"(?: ?{SIGN} *|:|(?<=\d) x (?=\$?\d)| (?=\\(?:pi|sqrt)))"
IN_PROSE = rf"(?<![A-Za-z\d])(?:-\$?)?{TERM}(?:{OPERATOR}-?\$?{TERM})*+"
DELIMITED = (
    r"\$\$(?P<display>[^$]+)\$\$|\\\[(?P<bracket>.{1,2000}?)\\\]|\\\((?P<inline>.{1,2000}?)\\\)"
    r"|(?<!\d)\$(?P<dollar>[^\s$](?:[^$\n]*[^\s$])?| [^$\n]+ )\$(?!\d)"
)
EXPRESSION = re.compile(rf"{DELIMITED}|{IN_PROSE}", re.DOTALL)
BOX = re.compile(r"\\(?:boxed|fbox) ?(?:\{|(?<= )([^\s$]+))")
ANSWER_IS = re.compile(
    r"(?im)\banswer(?: to [^.\n:=]{1,60}?)? ?(?:is\b|(?:would|will|must|should) be\b|\"?[:=])"
    r"|^A:|答案[是为為:]|答えは|答:"
)
TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm) ?\{([^{}]*)\}")
PROSE_WORD = re.compile(
    r"(?<![\\A-Za-z])(?:[A-Za-z]{3,}|(?i:or|is|so|it|to|of|in|no|be|as|at|ou))(?![A-Za-z])|[^\W\x00-\u03ff]"
)

# A letter on a number, outside any formula or price: the m of "12m long".
ATTACHED_UNIT = re.compile(
    rf"(?<![\w.{{$£€^])({NUMBER})({'|'.join(UNITS)})(?![A-Za-z\d]|(?:\^\d)? ?[$}}\\=+*]| ?- ?\d|\()"
)
# The words before a number, and those after it, that make it only a bound.
BOUNDS = {
    "lower": (
        r"\b(?:at least|(?:no|not) (?:less|fewer) than|a minimum of)|至少[是有为]?",
        r"(?:or|and) (?:more|greater|higher|above|over|up)|at least|minimum|\+|以上",
    ),
    "upper": (
        r"\b(?:at most|(?:no|not) (?:more|greater) than|a maximum of)|not exceed"
        r"|(?:^|\b(?:is|are|be|can \w+) )up to|(?:至多|最多)[是有为]?|不超过",
        r"(?:or|and) (?:less|fewer|lower|below|under)|at most|max(?:imum)?|以下",
    ),
    "strict": (
        r"\b(?:(?:more|less|greater|fewer|higher|lower|larger|smaller) than|(?<!left )over|under|above|below|exceeds?)"
        r"|(?<!\S)[<>]=?|超过|[大小多少]于",
        r"(?!)",
    ),
}


class Reading(NamedTuple):
    latex: str  # several answers, whether a hedge or all of an equation's roots, have commas between them
    unit: str | None = None
    marked: bool = True  # False if it is merely the last one in some prose
    bound: str | None = None  # a key of BOUNDS


class Found(NamedTuple):
    latex: str
    start: int
    end: int


def read_maths(text: str) -> Reading | None:
    """A box comes first, then a bare expression, then "the answer is", and then the last expression in the prose."""
    bold = re.findall(r"\*\*([^*\n]+)\*\*", text.rpartition("\n")[2])
    text = _in_plain_notation(text)
    if re.search(r"\\boxed\{[^{}]+\Z", text) and text.count("\\boxed") == 1:  # cut off inside its answer
        return None
    bare = _whole_expression(text)
    if bare and not BOX.search(text):
        return bare
    boxes = _boxes(text)
    found = _expressions(text, boxes)
    found = [each for each in found if not _is_ruled_out(text, each)]
    marked = [each for each in boxes if each in found] or _stated(text, found)
    if not marked and (boxes or not found):
        return None
    last = marked[-1] if marked else _in_bold(text, found, bold) or _conclusion(text, found)

    offered = _with_neighbours(text, found, last)
    for earlier in reversed(marked[:-1]):
        if earlier not in offered and offers_both(text[earlier.end : offered[0].start]):
            offered.insert(0, earlier)
    readings = [_content(each.latex) for each in offered]
    latex = ", ".join(dict.fromkeys(each.latex for each in readings))
    # A box commits to its value, as in "so we need at least \boxed{5}".
    bound = readings[-1].bound
    if not bound and last not in boxes:
        bound = _bound(text[: last.start], text[last.end :])
    return Reading(latex, readings[-1].unit or _unit(text[last.end :]), bool(marked), bound)


def with_units_apart(text: str) -> str:
    """For an answer that is a plain number. Otherwise 12m may be a product."""
    return ATTACHED_UNIT.sub(r"\1 \2", text)


def _bound(before: str, after: str) -> str | None:
    for kind, (leading, trailing) in BOUNDS.items():
        if re.search(rf"(?im)(?:{leading}) ?\$?\Z", before[-CONTEXT:]):
            return kind
        if re.match(rf"(?im)(?: \w+)??,? ?\(?(?:{trailing})(?: [a-z]+)?(?:[.,;!)。]| ?$)", after[:CONTEXT]):
            return kind
    return None


def _in_plain_notation(text: str) -> str:
    text = re.sub(r"° ?[CF]\b", "", text)
    text = re.sub(r"[₀-₉]+", lambda base: "_{" + normalize("NFKC", base[0]) + "}", text)
    text = text.translate(PLAIN_CHARACTERS).translate(SYMBOLS)
    text = re.sub(r"<<[^<>]*>>", "", text)  # GSM8K's notes for a calculator
    text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", lambda power: "^{" + normalize("NFKC", power[0]).replace("−", "-") + "}", text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda part: " " + normalize("NFKC", part[0]).replace("\u2044", "/"), text)
    text = re.sub(r"(?<=[\w)])\*\*(?=\d|-\d)", "^", text).replace("**", "").replace("`", "")
    text = re.sub(r"(?m)^ *(?:[-*] (?=[A-Za-z]{2})|\d+\. (?=[A-Z]))", "", text)  # a list's bullets and numbers
    text = re.sub(
        r"\\\$|\^ ?\{?\\circ\}?(?<=circ)(?!\})|\^ ?\{\\circ\}|\\(?:left|right|displaystyle)(?![a-z])", "", text
    )
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3})", "", text)
    text = re.sub(r"(?<!\\)\\[!,; ]|~", " ", text)
    text = re.sub(
        r"(?<![\d.,])[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)(?![\d/]|,\d)", _without_separators, text
    )
    text = re.sub(rf"(?:(?<![A-Za-z\\])({FUNCTIONS})(?![A-Za-z]))", r"\\\1", text).replace("√", r"\sqrt")
    text = re.sub(r"\\sqrt(?:\(([^()]*)\)|(?<=t)(\d+)(?![\d{]))", lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    text = re.sub(r"(?i)\b(?:negative|(?<![\w] )minus|(?<=is )minus) (?=\d)", "-", text)
    text = re.sub(r"(?<=\d) ?(?:percent|per cent)\b", "%", text)
    text = re.sub(r"(?<![.\d])(\d+) and a half\b", r"\1.5", text)
    text = re.sub(r"(?<=\d) squared\b", "^2", text)
    scale = "|".join(SCALES)
    text = re.sub(rf"(?i)(?<![\d.])(\d+(?:\.\d+)?) *(?:\\text\{{ *({scale}) *\}}|({scale})(?![a-z]))", _scaled, text)
    return re.sub(r"[ \t]+", " ", text).strip()


def _without_separators(number: re.Match[str]) -> str:
    before = number.string[max(0, number.start() - 1) : number.start()]
    after = number.string[number.end() : number.end() + 1]
    is_pair = before in ("(", "[") and after in (")", "]")  # such as the interval (1,100)
    return number[0] if is_pair else re.sub("[, ]", "", number[0])


def _scaled(number: re.Match[str]) -> str:
    power = SCALES[(number[2] or number[3]).lower()]
    return f"{Decimal(number[1]).scaleb(power):f}"


def has_prose(text: str) -> bool:
    outside_braces = re.sub(BRACES, "", text)
    if re.search(r"[\\^]", text):  # then abc may be a product
        outside_braces = re.sub(r"(?<=[\d^+*/=(-])[a-z]{3}\b|\b[a-z]{3}(?=[\^+*/)])", "", outside_braces)
    return PROSE_WORD.search(outside_braces) is not None


def _whole_expression(text: str) -> Reading | None:
    """The text as one expression, if it is nothing else but a unit."""
    delimited = re.fullmatch(DELIMITED, text.rstrip(".。"), re.DOTALL)
    if delimited and not re.search(r"\\[)\]]", _inside(delimited)):
        text = _inside(delimited)
    elif re.search(r"\n(?!.*\\end)|\\[(\[]|\d[.?!] |^A:|\":", text.replace("\\\\", ""), re.DOTALL):
        return None
    reading = _without_unit(text.replace("$", ""))
    return reading if reading.latex and not has_prose(reading.latex) else None


def _content(latex: str) -> Reading:
    """What a box or a pair of dollar signs holds."""
    whole = _without_unit(latex)
    if whole.bound:  # the "or" of "or more" lists nothing
        return whole
    latex = re.sub(r"(?:\\q?quad|\s)*(?:\\text ?\{ ?(?:or|and) ?\}|\b(?:or|and)\b)(?:\\q?quad|\s)*", ", ", latex)
    return _without_unit(re.sub(r", ?,", ",", latex).replace("$", ""))


def _without_unit(latex: str) -> Reading:
    latex = latex.strip().rstrip(".。").strip()
    leading = TEXT.match(latex)
    bound = _bound(leading[1].strip(), "") if leading else None
    if leading and bound:
        return Reading(latex[leading.end() :].strip(), bound=bound)
    only_text = TEXT.fullmatch(latex)
    if only_text and re.fullmatch(rf" ?-?{NUMBER}[ A-Za-z]*", only_text[1]):
        latex = only_text[1].strip()
    power = r"(?:\^\{?-?\d\}?)?"
    in_text = rf"(?:/? ?\\(?:text|mbox|mathrm) ?\{{(?![ie]\}})[^{{}}\d]*\}}{power})+"
    in_words = rf"(?: ?(?:{'|'.join(UNITS)})(?<!\d[a-zA-Z])\b{power}(?:/[a-z]+{power})?)"
    counted = r"(?: [a-z]{3,}){1,3}| \((?=[^)]*[a-z]{3})[A-Za-z][A-Za-z -]*\)"
    measure = re.fullmatch(rf"(.*?(?:[\d}})]|\\pi)) ?({in_text})", latex, re.DOTALL)
    measure = measure or re.fullmatch(rf"(-?{NUMBER}(?:/\d+)?)({in_words}|{counted})", latex)
    measure = measure or re.fullmatch(rf"(\d.*= ?-?{NUMBER})({in_words})", latex)  # a calculation's result
    if not measure or re.match(rf"(?i) ?(?:{IS_WRONG}|cubed|factorial)", measure[2]):
        return Reading(latex)
    words = TEXT.sub(r"\1", measure[2])
    return Reading(measure[1].strip(), _unit(words), bound=_bound("", words))


def _unit(following: str) -> str | None:
    for unit in UNITS:
        if re.match(rf"(?:\$|\\\))?[ (]*(?:{unit})\b", following):
            return unit
    return None


def _inside(match: re.Match[str]) -> str:
    return "".join(match.groups("")).strip() or match[0]


def _boxes(text: str) -> list[Found]:
    boxes: list[Found] = []
    for opening in BOX.finditer(text):
        if boxes and opening.start() < boxes[-1].end:
            continue
        if opening[1]:
            boxes.append(Found(opening[1], *opening.span()))
            continue
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                boxes.append(Found(text[opening.end() : brace.start()], opening.start(), brace.end()))
                break
    return [box for box in boxes if box.latex.strip()]  # an empty one repeats the prompt's instruction


def _expressions(text: str, boxes: list[Found]) -> list[Found]:
    """Every box, every piece of delimited maths, and every number or formula in the prose, in order."""
    for box in boxes:
        text = text[: box.start] + "\0" * (box.end - box.start) + text[box.end :]
    found = list(boxes)
    match = EXPRESSION.search(text)
    while match:
        latex, end = _inside(match), match.end()
        is_delimited = match.lastgroup is not None
        is_power_of_unit = text[max(0, match.start() - 2) : match.start()].endswith(("^", "^{"))
        if is_delimited and ("\0" in latex or has_prose(latex)):
            end = match.start() + 1  # around a box, or two prices: look inside
        elif is_delimited or (re.search(r"[\d\\]", latex) and not is_power_of_unit):
            is_unit = re.fullmatch(r"[a-z](?:/[a-z])?\^\{?\d\}?", latex) and found and match.start() - found[-1].end < 2
            if not is_unit:
                found.append(Found(latex, *match.span()))
        match = EXPRESSION.search(text, end)
    return sorted(found, key=lambda each: each.start)


def _is_ruled_out(text: str, found: Found) -> bool:
    before = text[max(0, found.start - CONTEXT) : found.start]
    denied = re.search(rf"(?i)(?:{NOT}|(?:is|be) (?:more|less|greater|fewer) than|!=|\\neq?) ?(?:\$|\\\()?\Z", before)
    return bool(denied or re.match(rf"(?i)(?:\$|\\\))? ?{IS_WRONG}", text[found.end : found.end + CONTEXT]))


def _stated(text: str, found: list[Found]) -> list[Found]:
    """What follows each "the answer is" in its sentence, or the result of the sum that does."""
    stated = []
    for words in ANSWER_IS.finditer(text):
        start = len(text) - len(text[words.end() :].lstrip(" :\n"))
        stop = re.compile(r"[.。](?:\s|\Z)|\n|\Z|,? (?:because|since|as|which)\b").search(text, start)
        assert stop
        sentence = [each for each in found if start <= each.start < stop.start()]
        if not sentence:
            continue
        results = [each for each in sentence if "=" in text[sentence[0].start : each.end]]
        is_direct = sentence[0].start - start < 3 and not re.match(r" ?\w+ [-+*/x=] ", text[sentence[0].end :])
        if is_direct:
            stated.append(sentence[0])
        elif text[stop.end() :].strip() == "" or "final" in text[max(0, words.start() - 8) : words.start()].lower():
            stated.append(results[-1] if results else _conclusion(text, sentence))
    return stated


def _in_bold(text: str, found: list[Found], bold: list[str]) -> Found | None:
    """The last sentence's one number in bold."""
    numbers = re.findall(NUMBER, _in_plain_notation(" ".join(bold)))
    for each in reversed(found):
        if numbers == [each.latex] and not re.search(r"[.?!] |\n|=", text[each.end :]):
            return each
    return None


def _conclusion(text: str, found: list[Found]) -> Found:
    """The last expression, less an aside in brackets or a reason that follows the answer."""
    first, last = found[0], found[-1]
    if first.start < 2 and re.match(r"(?i)[.,]?\s*(?:explanation|because|since)\b", text[first.end :]):
        return first
    for each in reversed(found[:-1]):
        if re.fullmatch(r"(?: \w+){0,2} \((?:[^()\n]|\([^()]*\))*\)\.?", text[each.end :]):
            return each
    return last


def _with_neighbours(text: str, found: list[Found], chosen: Found) -> list[Found]:
    first = last = found.index(chosen)
    while first > 0 and _are_listed(text, found[first - 1], found[first]):
        first -= 1
    while last + 1 < len(found) and _are_listed(text, found[last], found[last + 1]):
        last += 1
    return found[first : last + 1]


def _are_listed(text: str, left: Found, right: Found) -> bool:
    """Whether two expressions are offered together, as in "17 or 18" and "2, 3 and 4"."""
    between = re.sub(r"\$|\\[()\[\]]|\\text\{|\\q?quad|[{}]", "", text[left.end : right.start])
    if len(between) > CONTEXT:
        return False
    if re.search(r"[a-z]", re.sub(r"\\[a-z]+|\A[a-z] ?=", "", left.latex)) and "=" in left.latex:
        return False  # "2x = 28, or x = 14" is a step
    filler = r"(?:[\s,]|it is|it's|even|about|also|the answer is|[a-z] ?=)*"
    if re.search(rf"(?i)\A(?: \w+){{0,2}}[\s,.;?(]*(?:but |though )?(?:it )?(?:{OR}{filler})+\Z", between):
        # "0.5 hours, or 30 minutes" says one thing twice.
        units = {_unit(text[left.end :]), _unit(text[right.end :])}
        return None in units or len(units) == 1
    counted = re.fullmatch(r"( [a-z]+),? ", between)
    if counted and between.endswith(", ") and text.startswith(counted[1], right.end):  # "17 pears, 18 pears"
        return True
    if counted and "," not in between and _unit(between) and _unit(text[right.end :]):  # "2 hours 30 minutes"
        return True
    if "\n" in between or between in ("", ". "):
        before = text[: left.start].rpartition("\n")[2]
        is_alone = not before.strip("-* ") and not re.match(r" \w", text[right.end :])
        return not between.strip("-*. \n") and is_alone and re.fullmatch(rf"-?{NUMBER}", left.latex) is not None
    if re.fullmatch(r" ?(?:[,;?、和]|,? ?and|to|到|至)? ?", between):
        goes_on = re.match(r" [a-z]", text[right.end :]) and between.strip() == ","  # "After day 3, 18 remain"
        is_step = between.strip() in ("", ",", "and") and ("=" in left.latex) != ("=" in right.latex)
        return not goes_on and not is_step
    return False
