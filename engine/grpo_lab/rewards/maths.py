"""The layer that compares a reply's final expression with the answer. Plain numbers aside, math-verify decides."""

import logging
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from grpo_lab.core.messages import Answer, Reply, as_text, prompt_text
from grpo_lab.rewards.answers import accepted_answers
from grpo_lab.rewards.extraction import final_answer, marked_answer
from grpo_lab.rewards.maths_reading import NUMBER, TEXT, Reading, has_prose, read_maths, with_units_apart
from grpo_lab.rewards.sample import BuiltIn, Sample, UnusableAnswer

DECIMALS = 6  # 0.333333 is a third, as it is for math-verify
RELATIVE_ERROR = 1e-5  # but that rounding must not make all small numbers equal
NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
PLAIN_NUMBER = re.compile(r"[-+]?(?:\d{1,300}(?:\.\d{1,300})?|\.\d{1,300})(?:[eE][-+]?\d{1,3})?")
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
TIME_OR_DATE = re.compile(
    r"(?i)\d{1,2}(?::\d\d)+ ?(?:[ap]\.?m\.?)?|\d{1,2} ?(?:[ap]\.m\.?|[ap]m)"
    r"|\d{4}([-/.])\d\d?\1\d\d?(?:[ T].*)?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}"
    rf"|{MONTH} \d+(?:st|nd|rd|th)?(?:,? \d+)?|\d+(?:st|nd|rd|th)? {MONTH}(?:,? \d+)?"
)
BASE = re.compile(r"(?<![\w^])(?<!\^\{)\d[\dA-F.]*+[)}]? ?_ ?(?:\{([^}]*)\}|(\w+))")
# To a question with these words, "at least 18" or "at most 18" is an ordinary way to say 18.
ASKS_FOR_BOUND = {
    "lower": re.compile(r"(?i)\b(?:minimum|fewest|smallest|the least)\b|至少|最少"),
    "upper": re.compile(r"(?i)\b(?:maximum|greatest|largest|the most)\b|至多|最多"),
}


class MathAnswer(BuiltIn):
    """1 if the reply's final number or expression equals the answer. Understands \\boxed{} and #### N."""

    needs_answer = reply_can_hang_it = True

    def warm_up(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-out is off
        self.score(Sample("", Reply("$\\sqrt{x^2} + 1$"), answer="x + \\frac{1}{2}"))

    def is_quick_to_check(self, answer: Answer) -> bool:
        listed = answer if isinstance(answer, list) else [answer]
        return all(_is_plain_number(as_text(each)) for each in listed)

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        for each in accepted_answers(answer):
            if not _is_plain_number(as_text(each)):
                _read_answer(as_text(each))

    def score(self, sample: Sample) -> float:
        assert sample.answer is not None
        accepted = [_read_answer(as_text(each)) for each in accepted_answers(sample.answer)]
        text = marked_answer(sample.parsed.text)
        if text.lower().rstrip(".") in NUMBER_WORDS:
            text = str(NUMBER_WORDS.index(text.lower().rstrip(".")))
        if all(_number(each.latex) is not None for each in accepted):
            text = with_units_apart(text)
        given = read_maths(text)
        if given is None:  # though it may be the word of a \text{} answer
            return float(any(_spelling(each.latex) == _spelling(text.rstrip(".")) for each in accepted))
        if given.bound in ASKS_FOR_BOUND and ASKS_FOR_BOUND[given.bound].search(prompt_text(sample.prompt)):
            given = given._replace(bound=None)
        return float(any(_agree(expected, given) for expected in accepted))


def _is_plain_number(answer: str) -> bool:
    """Alone, or at the end of a worked solution as in GSM8K."""
    if "####" in answer:
        answer = final_answer(answer)
    return bool(PLAIN_NUMBER.fullmatch(answer) or re.fullmatch(r"-?\$?[1-9]\d{0,2}(,\d{3})*(\.\d+)?%?", answer))


@lru_cache(maxsize=256)
def _read_answer(answer: str) -> Reading:
    text = final_answer(answer)
    if TIME_OR_DATE.fullmatch(text):
        raise UnusableAnswer(answer, "is a time or a date, not a number. Use exact_match")
    if re.fullmatch(r"\d+(?:-\d+)+", text):
        raise UnusableAnswer(answer, "is a range or a code, not a number. Use exact_match")
    reading = read_maths(text)
    if reading is None or text.startswith('{"') or not (reading.marked or _ends_in_one_number(text)):
        raise UnusableAnswer(answer, "is not a number or an expression")
    if reading.bound == "strict":
        raise UnusableAnswer(answer, "is a bound, not a number. Write it as an inequality")
    # LaTeX that math-verify cannot read is still compared as text.
    if _number(reading.latex) is None and not re.search(r"[\\^]", reading.latex) and _parse(reading.latex) is None:
        raise UnusableAnswer(answer, "is not a number or an expression")
    return reading


def _ends_in_one_number(prose: str) -> bool:
    """Whether it is sure which part of it is the answer: "So 18 eggs are left", but not "Apollo 11"."""
    sentence = re.split(r"[.。]\s+|\n", prose.strip())[-1]
    if re.fullmatch(r"[A-Za-z -]+\d+\.?", sentence) and len(sentence.split()) < 3:
        return False
    result = re.sub(r"\$[^$]+\$|\\\(.+?\\\)", "0", sentence.rpartition("=")[2])
    numbers = re.findall(r"\d+(?:[.,/]\d+)*", result)
    is_list = re.search(r"\b(?:and|or)\b", sentence) and not has_prose(re.sub(r"\b(?:and|or)\b", "", sentence))
    return len(numbers) == 1 or bool(is_list)


def _agree(expected: Reading, given: Reading) -> bool:
    if expected.unit and given.unit and expected.unit != given.unit:
        return False
    if given.bound not in (None, expected.bound):
        return False
    if _spelling(expected.latex) == _spelling(given.latex):
        return True
    return any(_are_equal(expected.latex, result) for result in _results(given.latex, expected.latex))


def _spelling(latex: str) -> str:
    words = TEXT.fullmatch(latex)
    if words or re.fullmatch("[A-Za-z]{3,}", latex):
        latex = words[1].strip("() ") if words else latex
        latex = latex.lower() if len(latex) > 1 else latex
    return re.sub(r"(?<!\d) | (?!\d)", "", latex).replace("dfrac", "frac")


def _results(given: str, expected: str) -> list[str]:
    """What a calculation comes to. "1/3 ≈ 0.33" gives both."""
    if "=" in expected or re.search(r"[<>!]=|,.*=|=.*,.*=|\\[lg]eq?\b", given):
        return [given]
    exact, _, rounded = given.partition(r"\approx")
    sides = [side.strip() for side in exact.split("=")]
    if len(sides) == 2 and _number(sides[0]) is not None and _is_unfinished_sum(sides[1]):
        return sides[:1]
    if not rounded:
        return sides[-1:]
    return [rounded.strip()] if sides[-1].isdigit() else [sides[-1], rounded.strip()]


def _is_unfinished_sum(latex: str) -> bool:
    return re.fullmatch(rf"[ (]*-?{NUMBER}(?:[ )]*(?:[-+*x]|\\times|\\cdot)[ (]*{NUMBER})+[ )]*", latex) is not None


def _are_equal(expected: str, given: str) -> bool:
    # math-verify drops a number's base. A reply may leave it out, but may not name another.
    if not _bases(given) <= (_bases(expected) or {"10"}):
        return False
    wanted = _number(expected)
    if wanted is None:
        return _verify(expected, given)
    if wanted.denominator != 1 and re.fullmatch(r"-?\d+,\d\d?", given):  # a decimal comma
        given = given.replace(",", ".")
    value = _number(given)
    if value is None:
        # Or copying out "12 * 13" from the question would be paid.
        return not _is_unfinished_sum(given) and _verify(expected, given)
    values = [value]
    if given.endswith("%") != expected.endswith("%"):  # 50% is both 50 and 0.5
        values.append(value / 100 if given.endswith("%") else value * 100)
    is_rounded = "." in expected + given
    return any(each == wanted or (is_rounded and _are_close(wanted, each)) for each in values)


def _bases(latex: str) -> set[str]:
    return {(braced or bare).strip() for braced, bare in BASE.findall(latex)}


def _are_close(wanted: Fraction, value: Fraction) -> bool:
    is_near = abs(wanted - value) <= abs(wanted) * Fraction(RELATIVE_ERROR)
    return is_near and round(wanted, DECIMALS) == round(value, DECIMALS)


def _number(latex: str) -> Fraction | None:
    """The exact value of a number, a fraction or a mixed number, without any percent sign."""
    text = re.sub(r" ?\\?%\Z", "", latex.strip())
    text = re.sub(r" ?(?:\\times|\\cdot|[*x]) ?10\^\{?([-+]?\d+)\}?\Z", r"e\1", text)
    text = re.sub(r"\A(-?\d*) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}\Z", r"\1 \2/\3", text)
    text = re.sub(r"\A- ", "-", text.strip())
    if PLAIN_NUMBER.fullmatch(text):
        return Fraction(text)
    mixed = re.fullmatch(r"(-?)(?:(\d{1,300}) )?(\d{1,300}) ?/ ?([1-9]\d{0,300})", text)
    if not mixed:
        return None
    size = int(mixed[2] or 0) + Fraction(int(mixed[3]), int(mixed[4]))
    return -size if mixed[1] else size


def _verify(expected: str, given: str) -> bool:
    from math_verify import verify

    wanted, value = _parse(expected), _parse(given)
    if wanted is None or value is None:
        return False
    return not _differ_in_value(wanted, value) and verify(wanted, value, timeout_seconds=None)


def _differ_in_value(wanted: Any, value: Any) -> bool:
    """True only if working both out shows that they differ.

    math-verify rounds before it compares, so to it any two tiny numbers are equal. And it can take seconds to find
    that two formulas differ, which trying one value for each variable shows at once.
    """
    from sympy import Eq, Expr, FiniteSet, Interval, Rational, Tuple, UnevaluatedExpr

    if isinstance(wanted, Eq) and isinstance(value, Eq):
        unknowns = (wanted.lhs, value.lhs)
        if not all(each.is_Symbol for each in unknowns) or wanted.rhs.has(*unknowns) or value.rhs.has(*unknowns):
            return False
        return wanted.lhs.name != value.lhs.name or _differ_in_value(wanted.rhs, value.rhs)
    wanted, value = (each.rhs if isinstance(each, Eq) and each.lhs.is_Symbol else each for each in (wanted, value))
    if isinstance(wanted, FiniteSet) and isinstance(value, FiniteSet):
        return any(all(_differ_in_value(each, other) for other in value.args) for each in wanted.args)
    if isinstance(wanted, Tuple | Interval) and isinstance(value, Tuple | Interval):
        return any(map(_differ_in_value, wanted.args, value.args))
    for each in (wanted, value):
        if not isinstance(each, Expr) or each.is_Symbol or each.has(UnevaluatedExpr):  # the last is a percentage
            return False
    try:
        variables = wanted.free_symbols | value.free_symbols
        names = sorted(each.name for each in variables)
        point = {each: Rational(7 + 3 * names.index(each.name), 11) for each in variables}
        error = abs((wanted - value).evalf(30, subs=point))
        return bool(error > RELATIVE_ERROR * abs(wanted.evalf(30, subs=point)) + 1e-120)
    except Exception:  # SymPy raises errors of many kinds for what has no value, and then math-verify decides
        return False


@lru_cache(maxsize=256)
def _parse(latex: str) -> Any:
    """All of it as one SymPy object, or None. Given bare, math-verify would take one number from it."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    latex = re.sub(r"(?<![\d.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)(?<!\de[-+]\d)", r"(\1 \\times 10^{\2})", latex)
    latex = re.sub(r"(?<![\d.^_])(\d+) (\d+)/(\d+)", r"(\1 + \\frac{\2}{\3})", latex)
    latex = re.sub(r"(?<![\w^{}])(\d+(?:\.\d+)?) (?=\d)", r"\1, ", latex)  # side by side, they would be added
    latex = re.sub(r"\^(\d{2,}|-\d+)", r"^{\1}", latex)
    # Units are gone by now. Its own list of them would also take the m from 2m.
    tidying = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=tidying)]
    parsed = parse(f"$$\\boxed{{{latex}}}$$", config, "no_fallback", "first_match", parsing_timeout=None)
    return parsed[0] if parsed else None
