"""Holding rows out. A row's side follows from its own text, so it stays the same as the file grows or is reordered.

In a split by label, it follows from the row's place among its label's rows, which stays the same as rows are appended.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import normalize

from grpo_lab.envs.contract import Split

VALIDATION_SHARE = 0.25  # of the test's
GOLDEN_STEP = (5**0.5 - 1) / 2
FEWEST_HELD_OUT = 2  # an interval needs as many
# Sentence marks and quotes, except between digits, where 3.5 is not 35 or 3:5.
MARKS = re.compile(r"""(?<!\d)[,:]|[,:.](?!\d)|[;!?¿¡"'`‘’“”„«»…。、]""")
TOKENS = re.compile(r"\w+|\S")


class Keys(NamedTuple):
    prompt: str
    group: str
    label: str | None = None  # to hold out the same share of each


def twin_key(text: str) -> str:
    """The same for texts that differ only in case, spacing, quotes and sentence marks."""
    plain = normalize("NFKC", text).casefold()
    return " ".join(TOKENS.findall(MARKS.sub(" ", plain))) or plain


def split_rows(keys: Sequence[Keys], given_test: range, fraction: float, seed: int) -> dict[Split, list[int]]:
    """Row numbers for each split, held-out ones shuffled. `given_test` are the rows from a second source.

    A row whose prompt or group is held out never trains, and a prompt is held out once.
    """
    pool = range(len(keys) - len(given_test))
    draws = _draws(keys[: len(pool)], seed)
    in_order = sorted(draws)
    test_edge = _edge(in_order, 0.0, 0.0 if given_test else fraction, len(pool))
    validation_edge = _edge(in_order, test_edge, fraction * VALIDATION_SHARE, len(pool))
    candidates: dict[Split, list[int]] = {
        "test": list(given_test) or [row for row in pool if draws[row] < test_edge],
        "validation": [row for row in pool if test_edge <= draws[row] < validation_edge],
        "train": [row for row in pool if draws[row] >= validation_edge],
    }

    splits: dict[Split, list[int]] = {}
    prompts: set[str] = set()
    groups: set[str] = set()
    for name, rows in candidates.items():
        rows = [row for row in rows if keys[row].prompt not in prompts and keys[row].group not in groups]
        prompts.update(keys[row].prompt for row in rows)
        groups.update(keys[row].group for row in rows if keys[row].group)
        if name != "train":
            once = {keys[row].prompt: row for row in reversed(rows)}
            rows = sorted(once.values(), key=lambda row: _draw(seed, f"order/{keys[row].prompt}"))
        splits[name] = rows
    return splits


def _draws(keys: Sequence[Keys], seed: int) -> list[float]:
    """One for each row. Those under the held-out share are held out."""
    draws: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for prompt, group, label in keys:
        key = group or prompt
        if key in draws:
            continue
        if label is None:
            draws[key] = _draw(seed, key)
            continue
        # Steps of the golden ratio fill the range evenly at any length. A label's first row is never held out.
        draws[key] = (_draw(seed, label) + counts[label] * GOLDEN_STEP) % 1 if counts[label] else 1.0
        counts[label] += 1
    return [draws[group or prompt] for prompt, group, _ in keys]


def _draw(seed: int, key: str) -> float:
    """Uniform from 0 to 1."""
    digest = hashlib.blake2b(f"{seed}/{key}".encode(errors="replace"), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _edge(draws: list[float], start: float, share: float, rows: int) -> float:
    """Where a split that begins at `start` ends among the sorted draws.

    In a small table, chance could leave it too few rows to measure on, or leave none to train on. Only then does the
    edge move.
    """
    later = [draw for draw in draws if draw >= start]
    if not later:
        return start
    edge = start + share
    if round(rows * share) >= FEWEST_HELD_OUT and len(later) >= FEWEST_HELD_OUT:
        edge = max(edge, later[FEWEST_HELD_OUT - 1] + 2**-49)
    return min(edge, later[-1])
