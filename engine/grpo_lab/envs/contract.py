"""What an environment's author implements: an `Environment`, and the `Episode`s that it makes.

An episode is deterministic in its seed and the replies so far. A single-turn task is an episode of one step.
Nothing here knows about tokens or models. For a picture, a form or a hint in Play, see play.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal

from grpo_lab.core.messages import Answer, Prompt, Reply, Scores

Split = Literal["train", "validation", "test"]
FIRST_SEED: dict[Split, int] = {"train": 0, "validation": 1_000_000, "test": 2_000_000}
ScriptedPolicy = Callable[[Any, Random], str]  # (the environment's own Episode, randomness) -> reply


@dataclass(frozen=True)
class Layer:
    """One named part of the reward, which is the layers' weighted sum."""

    weight: float  # the default
    description: str


@dataclass(frozen=True)
class Outcome:
    layers: Scores  # by layer name; None where a layer does not apply
    action: str | None  # the reply as the environment understood it; None if it did not
    facts: Mapping[str, Any] = field(default_factory=dict)  # raw material for `figures` and `curves`


@dataclass(frozen=True)
class Problem:
    """A state to act from: the episode `seed` after the replies in `history`."""

    seed: int
    history: tuple[Reply, ...] = ()


class Episode(ABC):
    @property
    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def observe(self) -> Prompt:
        """All that a policy may see now, with the fixed text first so that prompts share it."""

    @abstractmethod
    def step(self, reply: Reply) -> Outcome:
        """Act on any reply, however malformed, and score it."""

    # The rest is optional. Built-in layers and people's reward functions read the first three.

    answer: Answer | None = None
    choices: Sequence[str] = ()  # the options' texts, which the prompt letters from A. The answer is then a letter.
    columns: Mapping[str, Any] | None = None
    task: str | None = None  # in a mix of tasks, each of which has its own sampling settings and curves

    def close(self) -> None:  # noqa: B027 (most episodes hold nothing)
        """Let go of any connection or process."""


class Environment(ABC):
    def __init__(self, options: Any) -> None:
        self.options = options

    @property
    @abstractmethod
    def layers(self) -> Mapping[str, Layer]: ...

    @abstractmethod
    def reset(self, seed: int) -> Episode: ...

    # The rest is optional. Which problems there are:

    @property
    def train_size(self) -> int:
        """Training problems in one epoch."""
        return 10_000

    def held_out_size(self, split: Split) -> int | None:
        """None if there is no end to them."""
        return None

    def problem(self, split: Split, index: int) -> Problem:
        """Problems of different splits never share a seed."""
        return Problem(FIRST_SEED[split] + index)

    # For training:

    def demonstration(self, episode: Any) -> str | None:
        """A good reply for the supervised warm start, or None if the environment has none."""
        return None

    def score_group(self, replies: Sequence[Sequence[Reply]]) -> Mapping[str, Sequence[float | None]]:
        """Layers that compare a training group's rollouts with each other: a score for each rollout."""
        return {}

    def curves(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        """Measures of a training step to chart, each by `chart's title/curve's name`."""
        return {}

    # For evaluation:

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        """Baselines: `random`, `heuristic`, `oracle` and each `exploit/NAME`, where the environment has them."""
        return {}

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        """Candidates that include the best single fixed reply to these problems."""
        return ()

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        """The environment's own measures of a policy, shown beside the return."""
        return {}

    # For what is slow to open:

    def prepare(self) -> list[str] | None:
        """Runs before the first episode. It may return notes for the person."""
        return None

    def close(self) -> None:  # noqa: B027 (most environments hold nothing)
        """End any process of its own."""
