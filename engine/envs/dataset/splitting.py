"""Holding rows out, with no prompt and no group on both sides."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.envs.contract import Split
from engine.seeds import seeded

MAX_TEST_ROWS = 2000
VALIDATION_SHARE = 0.25  # of the test's size


class Keys(NamedTuple):
    prompt: str
    group: str


def split_rows(keys: Sequence[Keys], given_test: range, fraction: float, seed: int) -> dict[Split, list[int]]:
    """Row numbers for each split, held-out ones shuffled. `given_test` are the rows from a second source.

    A row whose prompt or group is held out never trains, and a prompt is held out once.
    """
    pool = range(len(keys) - len(given_test))
    wanted = min(MAX_TEST_ROWS, round(len(pool) * fraction))
    units: dict[Keys, list[int]] = {}
    for row in pool:
        units.setdefault(Keys("", keys[row].group) if keys[row].group else keys[row], []).append(row)
    rng = seeded("split", seed)
    waiting = rng.sample(list(units.values()), len(units))

    def take(count: float) -> list[int]:
        rows: list[int] = []
        while len(rows) < count and len(waiting) > 1:
            rows += waiting.pop()
        return rows

    candidates: dict[Split, list[int]] = {"test": list(given_test) or take(wanted)}
    candidates["validation"] = take(wanted * VALIDATION_SHARE)
    candidates["train"] = sorted(row for unit in waiting for row in unit)

    splits: dict[Split, list[int]] = {}
    prompts: set[str] = set()
    groups: set[str] = set()
    for name, rows in candidates.items():
        rows = [row for row in rows if keys[row].prompt not in prompts and keys[row].group not in groups]
        prompts.update(keys[row].prompt for row in rows)
        groups.update(keys[row].group for row in rows if keys[row].group)
        if name != "train":
            once = list({keys[row].prompt: row for row in rows}.values())
            rows = rng.sample(once, len(once))
        splits[name] = rows
    return splits
