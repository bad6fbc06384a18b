"""The three formats of a reply, and what each earns."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from grpo_lab.core.messages import Reply


class Format(NamedTuple):
    tags: tuple[str, ...]
    right: float
    wrong: float


FORMATS = {
    "direct": Format(("answer",), 1.5, -0.5),
    "perception": Format(("perception", "answer"), 1.3, -0.2),
    "full": Format(("perception", "reasoning", "answer"), 1.0, 0.0),
}
INVALID = -1.0
FREE_TOKENS, LEAST_FACTOR = 300, 0.3
INSTRUCTION = (
    "Answer in the shortest format that works: <answer>...</answer> alone; after <perception>...</perception>; or "
    "after that and <reasoning>...</reasoning>."
)


class Parsed(NamedTuple):
    format: str
    answer: str


def parse(reply: Reply) -> Parsed | None:
    """None unless it is a format's tags in order, each filled, with nothing outside them."""
    before, *pieces = re.split(r"(</?(?:perception|reasoning|answer)>)", reply.text)
    inside, outside = pieces[1::4], [before, *pieces[3::4]]
    if not reply.finished or any(map(str.strip, outside)) or not all(map(str.strip, inside)):
        return None
    for name, kind in FORMATS.items():
        if pieces[::2] == [f"<{slash}{tag}>" for tag in kind.tags for slash in ("", "/")]:
            return Parsed(name, inside[-1].strip())
    return None


def write(name: str, **texts: str) -> str:
    return "".join(f"<{tag}>{texts[tag]}</{tag}>" for tag in FORMATS[name].tags)


def is_right(given: str, expected: str) -> bool:
    """The whole answer, apart from case, spacing, brackets or a full stop, and how a number is written."""
    first, second = (" ".join(text.casefold().split()).removesuffix(".").strip("() ") for text in (given, expected))
    with suppress(ValueError):
        return float(first) == float(second)
    return first == second != ""


def answer_score(parsed: Parsed | None, right: bool, tokens: int | None) -> float:
    """Length shrinks a reward, and never a penalty."""
    if parsed is None:
        return INVALID
    value = FORMATS[parsed.format].right if right else FORMATS[parsed.format].wrong
    return value * max(LEAST_FACTOR, FREE_TOKENS / max(FREE_TOKENS, tokens or 0)) if value > 0 else value


def diversity(group: Sequence[Parsed | None]) -> list[float]:
    """1 less its format's share of the group's valid replies."""
    counts = Counter(each.format for each in group if each)
    return [1 - counts[each.format] / counts.total() if each and counts.total() > 1 else 0.0 for each in group]
