"""Which training problems a step gets: a function of (seed, step) alone, so a resume is exact."""

from collections.abc import Sequence
from functools import lru_cache

from engine.envs.contract import Environment, Problem
from engine.seeds import derive_seed, seeded


def problems_for_step(
    env: Environment, pool: Sequence[int], seed: int, stage: str, step: int, count: int
) -> list[Problem]:
    """`step` counts from 0. Each epoch visits every problem of `pool` once, in a fresh order."""
    places = (divmod(place, len(pool)) for place in range(step * count, (step + 1) * count))
    return [
        env.problem("train", pool[_shuffled(len(pool), derive_seed(seed, stage, epoch))[place]])
        for epoch, place in places
    ]


@lru_cache(maxsize=4)
def _shuffled(size: int, seed: int) -> list[int]:
    return seeded(seed).sample(range(size), size)
