"""The answers that a row accepts, and the layer that compares a reply with them as text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import product
from string import ascii_uppercase
from typing import Any
from unicodedata import normalize

from grpo_lab.core.messages import Answer, as_text
from grpo_lab.core.settings import setting
from grpo_lab.rewards.extraction import final_answer, marked_answer
from grpo_lab.rewards.json_text import load_json
from grpo_lab.rewards.sample import BuiltIn, Sample, UnusableAnswer

# Full-width letters, digits and marks as ASCII, and curly quotes as straight ones.
PLAIN_CHARACTERS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans("\u2018’“”", "''\"\"")
FULL_STOPS = ".。।۔։።"  # noqa: RUF001
EMPHASIS = re.compile(r"\*\*([^*]+)\*\*|`([^`]+)`|\$?\\boxed\{(?:\\text\{([^{}]+)\}|([^{}]+))\}\$?")
# Quotation marks, and Markdown's italics. Curly ones are straight by then.
ENCLOSING_MARKS = ('""', "''", "«»", "»«", '„"', "「」", "『』", "**")


def accepted_answers(answer: Answer) -> list[Any]:
    """A list is of accepted answers, and so is a cell's text that holds a JSON list of texts."""
    if isinstance(answer, str) and re.match(r'\s*\[\s*"', answer):
        with suppress(ValueError):
            listed = load_json(answer)
            if all(isinstance(each, str) for each in listed):
                answer = listed
    candidates = answer if isinstance(answer, list) else [answer]
    accepted = [each for each in candidates if as_text(each)]
    if not accepted:
        raise UnusableAnswer(answer, "is empty")
    return accepted


def plain_text(text: str) -> str:
    """Without what does not change an answer: spacing, a final full stop, and bold, code or a box around it all."""
    text = " ".join(normalize("NFC", text).translate(PLAIN_CHARACTERS).split())
    emphasis = EMPHASIS.fullmatch(_without_full_stop(text))
    if emphasis:
        text = "".join(emphasis.groups("")).strip()
    return _without_full_stop(text)


def _unquoted(plain: str) -> str:
    if len(plain) > 2 and plain[0] + plain[-1] in ENCLOSING_MARKS:
        return plain_text(plain[1:-1])
    return plain


def _without_full_stop(text: str) -> str:
    return text[:-1].rstrip() if len(text) > 1 and text[-1] in FULL_STOPS else text


class ExactMatch(BuiltIn):
    """1 if the reply is the answer, or one of a list of them, apart from spacing, quotation marks and a full stop."""

    needs_answer = True
    ignore_case: bool = setting(True, "Ignore case", "Paris matches paris.")

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        if not any(final_answer(as_text(each)) for each in accepted_answers(answer)):
            raise UnusableAnswer(answer, "has nothing after its thinking or inside its <answer> tag")

    def score(self, sample: Sample) -> float:
        assert sample.answer is not None
        given = self._plain(marked_answer(sample.parsed.text))
        # Only the reply's marks go. The answer's may be the point, as in the output of a program.
        readings = {given, _unquoted(given)} - {""}
        accepted = accepted_answers(sample.answer)
        for answer in [sample.answer, *accepted]:
            if readings.intersection(self._spellings(answer, sample.choices)):
                return 1.0
        values = [accepted, *accepted] if accepted != [sample.answer] else accepted
        return float(any(self._is_same_value(*pair) for pair in product(readings, values)))

    def _plain(self, text: str) -> str:
        text = plain_text(text)
        return text.casefold() if self.ignore_case else text

    def _spellings(self, answer: Any, choices: Sequence[str]) -> list[str]:
        if isinstance(answer, bool):
            words = ["true", "True", "yes", "Yes"] if answer else ["false", "False", "no", "No"]
            return [self._plain(word) for word in words]
        text = final_answer(as_text(answer))
        spellings = [text]
        options = dict(zip(ascii_uppercase, choices, strict=False))
        if text in options:
            option = options[text]
            labels = [f"{text}.", f"{text})", f"({text})", f"{text}:"]
            spellings += labels + [f"{label} {option}" for label in labels]
            if option.strip().upper() not in options:  # or one reply would name two options
                spellings.append(option)
        return [self._plain(each) for each in spellings]

    def _is_same_value(self, given: str, answer: Any) -> bool:
        """An answer that is no text may be written in several ways: 2.50 is 2.5, and JSON may be spaced."""
        with suppress(ValueError, InvalidOperation):
            if isinstance(answer, list | dict):
                return load_json(given) == load_json(self._plain(as_text(answer)))
            if isinstance(answer, int | float) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", given):
                return Decimal(given) == Decimal(as_text(answer))
        return False
