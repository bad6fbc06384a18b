"""Layers that look at a reply's form alone."""

import re
from typing import Literal

from pydantic import field_validator

from engine.rewards.sample import BuiltIn, Sample
from engine.settings import setting


class Regex(BuiltIn):
    """1 if the reply matches a regular expression."""

    checks_form = reply_can_hang_it = True
    pattern: str | None = setting(None, "Pattern", "A Python regular expression, in which . matches newlines too.")
    whole_reply: bool = setting(True, "Whole reply", "Off accepts a match anywhere in the reply.")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    def score(self, sample: Sample) -> float:
        find = re.fullmatch if self.whole_reply else re.search
        return float(find(str(self.pattern), sample.reply.text.strip(), re.DOTALL) is not None)


class TagFormat(BuiltIn):
    """1 if the reply has each tag once, filled and in order, and then its answer unless the last tag is `answer`."""

    checks_form = True
    tags: str = setting("think", "Tags", "In order, such as: think, answer", pattern=r"^\w+([, ]+\w+)*$")

    def score(self, sample: Sample) -> float:
        names = re.findall(r"\w+", self.tags)
        before, *pieces = re.split(rf"(</?(?:{'|'.join(names)})>)", sample.reply.text)
        if before.strip() or pieces[::2] != [f"<{slash}{name}>" for name in names for slash in ("", "/")]:
            return 0.0
        filled = [bool(text.strip()) for text in pieces[1::2]]
        return float(filled == [True, False] * (len(names) - 1) + [True, names[-1] != "answer"])


class Length(BuiltIn):
    """1 for a reply up to a target length, falling to 0 at twice that. Empty and cut-off replies get 0."""

    target: int = setting(32, "Target length", "The longest reply that gets full credit.", ge=1)
    minimum: int = setting(1, "Minimum length", "A shorter reply gets its share of this.", ge=1)
    unit: Literal["words", "characters", "tokens"] = setting("words", "Unit", "What the lengths count.")

    def score(self, sample: Sample) -> float:
        text = sample.reply.text.strip()
        if not text or not sample.reply.finished:
            return 0.0
        length = {"words": len(text.split()), "characters": len(text), "tokens": len(sample.completion_ids)}[self.unit]
        return max(0.0, min(1.0, length / self.minimum, 2 - length / self.target))


class Repetition(BuiltIn):
    """The share of the reply's runs of words that are not repeats: 1 with no repetition."""

    words: int = setting(3, "Words in a run", "The length of the runs that are compared.", ge=1, le=100)

    def score(self, sample: Sample) -> float:
        words = sample.reply.text.casefold().split()
        runs = [tuple(words[start : start + self.words]) for start in range(len(words) - self.words + 1)]
        return len(set(runs)) / len(runs) if runs else 1.0
