"""What the built-in worlds share: states that are immutable, and training states from mixed play."""

from copy import copy
from functools import lru_cache
from typing import Any

from grpo_lab.core.messages import Reply
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import FIRST_SEED, Episode, Problem, Split
from grpo_lab.envs.registered import RegisteredEnvironment

SKILL = (0.7, 1.0)  # the share of a mixed player's moves that are the heuristic's


class Simulator(RegisteredEnvironment):
    """Its episodes hold nothing that a step changes in place, and it has `heuristic` and `random` policies."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._replayed = lru_cache(maxsize=4096)(super().replay)

    def replay(self, problem: Problem) -> Episode:
        return copy(self._replayed(problem))  # so a group's rollouts all start from one replay

    def problem(self, split: Split, index: int) -> Problem:
        """A state at any depth of an episode of mixed play, in a world of its own."""
        seed, policies = FIRST_SEED[split] + index, self.scripted_policies()
        rng, episode, history = seeded("mixed play", seed), self.reset(seed), []
        skill = rng.uniform(*SKILL)
        while not episode.done:
            history.append(Reply(policies["heuristic" if rng.random() < skill else "random"](episode, rng)))
            episode.step(history[-1])
        return Problem(seed, tuple(history[: rng.randrange(len(history))]))

    def task_names(self) -> list[str]:
        return []

    def demonstration(self, episode: Any) -> str:
        return self.scripted_policies()["heuristic"](episode, seeded(0))
