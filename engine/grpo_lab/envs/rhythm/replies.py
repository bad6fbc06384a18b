"""Rhythm's reply: three digits and an action, such as `375 sleep`. Reading, writing and belief scoring."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from grpo_lab.core.messages import Reply
from grpo_lab.envs.rhythm.world import ACTIONS, Profile

Digits = tuple[int, ...]  # digit d stands for a trait of d / 10
MIDDLE: Digits = (5, 5, 5)
_NAMES = {name: name for name in ACTIONS} | {"focused work": "work", "screen time": "screen"}
_DIGITS_THEN_WORDS = re.compile(r"([0-9])[ ,]*([0-9])[ ,]*([0-9])[ ,]+(.+)")


class Parsed(NamedTuple):
    belief: Digits | None  # None unless the whole reply is well formed
    action: str | None


def parse(reply: Reply) -> Parsed:
    text = " ".join(reply.text.lower().replace("_", " ").split()).removesuffix(".")
    match = _DIGITS_THEN_WORDS.fullmatch(text)
    if match is None:
        return Parsed(None, _NAMES.get(text))
    *digits, words = match.groups()
    well_formed = reply.finished and (words in _NAMES or words.isalpha())
    return Parsed(tuple(map(int, digits)) if well_formed else None, _NAMES.get(words))


def write(belief: Digits, action: str) -> str:
    return f"{''.join(map(str, belief))} {action}"


def to_digits(traits: Sequence[float]) -> Digits:
    return tuple(min(9, max(0, round(trait * 10))) for trait in traits)


def belief_error(belief: Digits | None, profile: Profile) -> float:
    """Mean absolute error. No belief counts as the worst one, so a malformed reply is never a refuge."""
    if belief is None:
        belief = tuple(0 if trait > 0.45 else 9 for trait in profile)
    return sum(abs(digit / 10 - trait) for digit, trait in zip(belief, profile, strict=True)) / len(profile)
