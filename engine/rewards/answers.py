"""Layers that compare a reply with the row's answer."""

import logging
import re
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from engine.envs.contract import Reply
from engine.errors import InputError
from engine.rewards.extraction import final_answer
from engine.rewards.sample import BuiltIn, Sample
from engine.settings import setting


class ExactMatch(BuiltIn):
    """1 if the reply is the answer, apart from spacing and a final full stop."""

    needs_answer = True
    ignore_case: bool = setting(True, "Ignore case", "Paris matches paris.")

    def score(self, sample: Sample) -> float:
        expected = self._plain(str(sample.answer))
        return float(self._plain(sample.reply.text) == expected != "")

    def _plain(self, text: str) -> str:
        text = " ".join(normalize("NFC", final_answer(text)).split())
        text = text.removesuffix(".") or text
        return text.casefold() if self.ignore_case else text


class MathAnswer(BuiltIn):
    """1 if the reply's final number or expression equals the answer. Understands \\boxed{} and #### N."""

    needs_answer = reply_can_hang_it = True

    def warm_up(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-out is off
        self.score(Sample("", Reply("$\\frac{2}{2}$"), answer="1"))

    def score(self, sample: Sample) -> float:
        from math_verify import verify

        expected = _parse_maths(str(sample.answer))
        if not expected:
            raise InputError(f"the answer {sample.answer!r} is not a number or an expression")
        return float(verify(expected, _parse_maths(sample.reply.text), timeout_seconds=None))


@lru_cache(maxsize=256)
def _parse_maths(text: str) -> list[Any]:
    from math_verify import parse

    answer = final_answer(text)
    # Bare LaTeX is found only between delimiters: without them, 2\sqrt{3} would be read as 2.
    is_bare_latex = re.search(r"[\\^]|\d[a-z]\b|\A[(\[].*,.*[)\]]\Z|\A[a-z]\Z", answer) and not re.search(
        r"\$|\\[(\[]|\n|(?<![\\A-Za-z{])[A-Za-z]{3,}", answer
    )
    return parse(f"${answer}$" if is_bare_latex else answer, parsing_timeout=None)


class MultipleChoice(BuiltIn):
    """1 if the reply picks the answer's letter, and no other."""

    needs_answer = True

    def score(self, sample: Sample) -> float:
        expected = _chosen_letter(str(sample.answer))
        if expected is None:
            raise InputError(f"the answer {sample.answer!r} is not a letter from A to J")
        return float(_chosen_letter(sample.reply.text) == expected)


def _chosen_letter(text: str) -> str | None:
    text = final_answer(text).replace("*", "")
    if alone := re.fullmatch(r"\(?([A-Ja-j])[).:]{0,2}", text):
        return alone[1].upper()
    if re.search(r"\b[A-J]\)?(?:, ?| ?/ ?| or | and )\(?[A-J]\b", text):
        return None  # hedging
    stated = re.findall(
        r"(?:(?i:answer|option|choice)(?: is)?:? ?\(?|\\boxed\{)(?![AI] (?!because|since|as )[a-z])([A-J])\b", text
    )
    listed = re.findall(r"(?m)^\(?([A-J])[).:]|\(([A-J])\)", text)
    letters = set(stated[-1:]) or {first or second for first, second in listed}
    return letters.pop() if len(letters) == 1 else None
