"""Questions about a picture, from one glance to several steps, and their worked answers."""

import re
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from grpo_lab.envs.fs_grpo.pictures import COLOURS, SHAPES, Thing


class Worked(NamedTuple):
    perception: str
    reasoning: str
    answer: str


class Kind(NamedTuple):
    depth: str
    for_chart: bool
    text: str  # {a} and {b} are colours, and {s} a shape
    solve: Callable[..., tuple[str, object]]  # from the things and those words: the reasoning and the answer


def _count(things: list[Thing], word: str) -> int:
    return sum(word in thing[:2] for thing in things)


def _height(things: list[Thing], colour: str) -> int:
    return next(thing.height for thing in things if thing.colour == colour)


def _sum(first: int, sign: str, second: int) -> tuple[str, int]:
    result = first + second if sign == "+" else first - second
    return f"{first} {sign} {second} = {result}", result


def _yes(holds: bool) -> str:
    return "yes" if holds else "no"


KINDS = (
    Kind("glance", False, "Is there a {a} shape?", lambda t, a: (f"{_count(t, a)} {a}", _yes(_count(t, a) > 0))),
    Kind("glance", False, "How many shapes are there?", lambda t: ("Count them", len(t))),
    Kind(
        "glance",
        True,
        "What colour is the tallest bar?",
        lambda t: ("Take the highest", max(t, key=lambda x: x.height).colour),
    ),
    Kind("look", True, "What is the {a} bar's value?", lambda t, a: (f"Read {a}", _height(t, a))),
    Kind("look", False, "How many {s}s are there?", lambda t, s: (f"Count each {s}", _count(t, s))),
    Kind("steps", False, "How many shapes are not {a}?", lambda t, a: _sum(len(t), "-", _count(t, a))),
    Kind(
        "steps", True, "What is the {a} bar plus the {b} bar?", lambda t, a, b: _sum(_height(t, a), "+", _height(t, b))
    ),
    Kind(
        "steps", True, "What is the {a} bar minus the {b} bar?", lambda t, a, b: _sum(_height(t, a), "-", _height(t, b))
    ),
)


def ask(kind: Kind, things: list[Thing], rng: Random) -> str:
    first, second = rng.sample([thing.colour for thing in things] if kind.for_chart else list(COLOURS), 2)
    return kind.text.format(a=first, b=second, s=rng.choice(SHAPES))


def work_out(question: str, things: list[Thing]) -> Worked:
    seen = ", ".join(f"{thing.colour} {thing.height or thing.shape}" for thing in things)
    for kind in KINDS:
        match = re.fullmatch(re.sub(r"\{\w\}", r"(\\w+)", kind.text.replace("?", r"\?")), question)
        if match:
            reasoning, answer = kind.solve(things, *match.groups())
            return Worked(seen, reasoning, str(answer))
    raise ValueError(question)
