"""The layer that finds which option a reply picks."""

import re
from collections.abc import Sequence
from enum import IntEnum
from string import ascii_uppercase
from typing import NamedTuple

from grpo_lab.core.messages import Answer, as_text
from grpo_lab.rewards.answers import PLAIN_CHARACTERS, accepted_answers, plain_text
from grpo_lab.rewards.extraction import CORRECTION, IS_WRONG, NOT, OR, final_answer, marked_answer
from grpo_lab.rewards.sample import BuiltIn, Sample, UnusableAnswer

USUAL_LETTERS = "ABCDEFGHIJ"  # for a row whose options are not known
CONTEXT = 80  # characters on each side of a letter that say how it is meant

OPTION = r"(?:(?:the )?(?:options?|choices?|letter) |选项)?"
LETTER = r"(?<![A-Za-z0-9°'\\_])(?<![A-Za-z][.-])[A-Z](?![A-Za-z0-9'_+#]|-[A-Za-z]|\.[A-Za-z]\b)"
JOINED = rf"\)?(?: ?(?:[,/&、和]|(?i:and\b|nor\b)|(?i:{OR})) ?| ){{1,3}}(?i:{OPTION})\(?"
LETTERS = re.compile(rf"{LETTER}(?:{JOINED}(?![AI] (?!or|and|is|are)[a-z]){LETTER})*")
# After these, A is no article and I is no pronoun.
AFTER_A_LETTER = r" (?:is|are|was|seems|because|since|as|and|or|but|would be|must be)\b"

ANSWER_IS = (
    r"(?:(?:answer|(?:correct|right|best|my) (?:option|choice|one)|respuesta|réponse|antwort|ответ)"
    r"(?: to (?:this|the) question)?(?: (?:is|es|est|ist|(?:would|must|should) be))?"
    r"|(?:option|choice)(?: is|:)|\b(?:choose|pick|select|go with|going with)"
    r"|答案(?:应该)?[是为為]?|选择?|答え?は|正解は|정답은?)"
    r"(?:[\s:=\"'(\[-]|therefore|clearly|probably|most likely)*"
)
STATED_BEFORE = re.compile(rf"(?i){ANSWER_IS}{OPTION}\(?\Z")
STATED_AFTER = re.compile(
    r"(?i)\)? ?(?:(?:is|seems|must be) (?:the )?(?:correct|right|best|answer|my answer)\b|是?正确)"
)
RULED_OUT_BEFORE = re.compile(
    rf"(?i)(?:{NOT}|(?:{NOT} (?:think|believe)|unlikely|doubt)(?: that)? (?:it's|it is|the answer is)"
    rf"|anything but|rule out|eliminate|(?:wrong|incorrect) (?:answer|option|choice) is)"
    rf"(?: (?:choose|pick|select))? ?{OPTION}\(?\Z"
)
RULED_OUT_AFTER = re.compile(rf"(?i)\)? ?{IS_WRONG}")
HEDGE_BEFORE = re.compile(rf"(?i)(?:{OR}|\bbut)[\s,]*(?:(?:it is|it's|even|also) )?{OPTION}\(?\Z")
HEDGE_AFTER = re.compile(r"(?i)\)? (?:is (?:also|equally|possible)|(?:could|might|may) (?:also )?be|too\b|also\b)")


class Force(IntEnum):
    """How plainly a letter is given as the reply's pick."""

    PASSING = 0  # vitamin C
    NAMED = 1  # option C
    LABEL = 2  # C. Paris
    STATED = 3  # the answer is C


class Mention(NamedTuple):
    letters: set[str]  # several if they are named in one breath
    force: Force
    ruled_out: bool
    hedge: bool
    start: int
    end: int


class MultipleChoice(BuiltIn):
    """1 if the reply picks the answer's letter, and no other."""

    needs_answer = True

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        _right_letters(answer, choices)

    def score(self, sample: Sample) -> float:
        assert sample.answer is not None
        right = _right_letters(sample.answer, sample.choices)
        options = _options(sample.choices)
        if not sample.choices:
            options |= dict.fromkeys(right, "")
        return float(chosen_letter(marked_answer(sample.parsed.text), options) in right)


def _options(choices: Sequence[str]) -> dict[str, str]:
    return dict(zip(ascii_uppercase, choices, strict=False)) or dict.fromkeys(USUAL_LETTERS, "")


def _right_letters(answer: Answer, choices: Sequence[str]) -> set[str]:
    options = _options(choices)
    letters = set()
    for each in accepted_answers(answer):
        text = final_answer(as_text(each))
        is_letter = text in options or (not choices and re.fullmatch("[A-Z]", text))
        letter = text if is_letter else chosen_letter(text, options)
        if letter is None:
            raise UnusableAnswer(each, f"is not a letter from A to {max(options) if choices else 'Z'}")
        letters.add(letter)
    return letters


def chosen_letter(text: str, options: dict[str, str]) -> str | None:
    """None if the text picks no option, or more than one. An option's text is empty if it is not known."""
    plain = _without_markup(text)
    alone = re.fullmatch(r"[(\[\"']?([A-Za-z])[)\]\"'.:。]{0,2}", plain)
    if alone and alone[1].upper() in options:
        return alone[1].upper()
    by_text = _option_with_text(text, options) or _option_with_text(
        re.sub(rf"(?i)\A(?:the )?{ANSWER_IS}", "", plain), options
    )
    if by_text:
        return by_text

    mentions = _mentions(_without_option_texts(plain, options), options)
    pick = _strongest([each for each in mentions if not each.ruled_out], plain)
    if pick is None:
        return None
    (letter,) = pick.letters
    for later in mentions:
        if later.start > pick.start and later.ruled_out and letter in later.letters:
            return None
    beside = _option_with_text(plain[pick.end :].split("\n")[0].lstrip(").:- "), options)
    return letter if beside in (None, letter) else None


def _without_markup(text: str) -> str:
    text = text.translate(PLAIN_CHARACTERS)
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\boxed\{ ?\(?([A-Z])\)? ?\}", r"answer: (\1)", text)
    text = re.sub(r"\\boxed\{([^{}]*)\}", r"answer: \1", text)
    text = re.sub(r"```\w*\n|[*`$]|__|\\[()\[\]]", "", text)
    text = re.sub(r"[ \t]+", " ", text).strip()
    # A small letter counts only where it cannot be a word.
    small = r"(?m)(?:^\(?|(?i:answer is|answer:) ?\(?)([a-z])(?=\)|\.(?:\s|\Z)| ?$)"
    return re.sub(small, lambda found: found[0][:-1] + found[1].upper(), text)


def _option_with_text(text: str, options: dict[str, str]) -> str | None:
    given = plain_text(text)
    letters = [letter for letter, option in options.items() if option and plain_text(option).lower() == given.lower()]
    if len(letters) > 1:  # such as the genotypes Aa and aa
        letters = [letter for letter in letters if plain_text(options[letter]) == given]
    return letters[0] if len(letters) == 1 else None


def _without_option_texts(text: str, options: dict[str, str]) -> str:
    """The letters of "D. Both A and B" name one option. Every character keeps its place."""
    for letter, option in options.items():
        quoted = re.escape(_without_markup(option).rstrip("."))
        if quoted and re.search(LETTER, option):
            text = re.sub(rf"\b({letter}[).:] ?)({quoted})", lambda found: found[1] + "~" * len(found[2]), text)
    return text


def _mentions(text: str, options: dict[str, str]) -> list[Mention]:
    mentions = []
    for found in LETTERS.finditer(text):
        letters = set(re.findall(LETTER, found[0])) & options.keys()
        before = text[max(0, found.start() - CONTEXT) : found.start()]
        after = text[found.end() : found.end() + CONTEXT]
        is_word = found[0] in ("A", "I") and re.match(" [a-z0-9]", after) and not re.match(AFTER_A_LETTER, after)
        if not letters or is_word:
            continue
        ruled_out = bool(RULED_OUT_BEFORE.search(before) or RULED_OUT_AFTER.match(after))
        hedge = bool(HEDGE_BEFORE.search(before) or HEDGE_AFTER.match(after))
        mentions.append(Mention(letters, _force(before, after), ruled_out, hedge, *found.span()))
    return mentions


def _force(before: str, after: str) -> Force:
    if STATED_BEFORE.search(before) or STATED_AFTER.match(after):
        return Force.STATED
    opens_sentence = re.search(r"(?:\A|\n|[.,;?!。] )[ (\[-]*\Z", before)
    is_discussed = re.match(r"\) (?:is|are|was|would|does|has)\b", after)
    if opens_sentence and re.match(r"[.:,\]。]| [-–—(]| ?(?:\n|\Z)| (?:because|since)\b", after):
        return Force.LABEL
    if not before and re.match(r" [A-Z][a-z]|です|입니다", after):
        return Force.LABEL
    if after.startswith(")") and not is_discussed and re.search(r"(?:\A|[\s(])\Z", before):
        return Force.LABEL
    if is_discussed or re.search(r"(?i)(?:option |choice |选项)\Z", before):
        return Force.NAMED
    concludes = re.search(r"(?i)\b(?:is|it's|be|so|say|think|thus|therefore|hence|probably|definitely):? \Z", before)
    if concludes and re.match(r"[.,!]| ?(?:\n|\Z)| (?:because|since)\b", after):
        return Force.NAMED
    return Force.PASSING


def _strongest(mentions: list[Mention], text: str) -> Mention | None:
    """The plainest mention, unless another that is as plain, or a hedge, names another option."""
    force = max((each.force for each in mentions), default=Force.PASSING)
    if force == Force.PASSING:
        return None
    *rivals, pick = [each for each in mentions if each.force == force]
    if len(pick.letters) > 1:
        return None
    for rival in rivals:
        is_corrected = force == Force.STATED and CORRECTION.search(text, rival.end, pick.start)
        if rival.letters != pick.letters and not is_corrected:
            return None
    others = [each for each in mentions if each.letters != pick.letters]
    if any(each.hedge and (each.start > pick.start or force < Force.STATED) for each in others):
        return None
    listed = [each for each in others if text.startswith((".", ":"), each.end)]
    return None if force < Force.STATED and len(listed) > 1 else pick
