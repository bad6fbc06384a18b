"""The one contract that serves training, evaluation, Play and scoring.

An environment makes episodes, each deterministic in (seed, history). A single-turn task is an
episode of one step. Nothing here knows about tokens or models.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, Literal

from engine.errors import InputError
from engine.settings import Settings

# A chat message as transformers takes it: `content` is text, or a list of text and image parts.
Message = dict[str, Any]
Prompt = str | list[Message]
Split = Literal["train", "validation", "test"]
# A score is None only where the layer does not apply, never for a malformed reply.
Scores = dict[str, float | None]


@dataclass(frozen=True)
class Reply:
    text: str
    token_count: int | None = None  # None when no model wrote it
    finished: bool = True  # False when it was cut off at the length limit


@dataclass(frozen=True)
class Problem:
    """A state to act from: the episode `seed` after the replies in `history`."""

    seed: int
    history: tuple[Reply, ...] = ()


@dataclass(frozen=True)
class Outcome:
    layers: Scores
    action: str | None  # the reply as the environment understood it; None if it did not
    facts: Mapping[str, Any] = field(default_factory=dict)  # raw material for `figures`


@dataclass(frozen=True)
class Layer:
    weight: float  # the default
    description: str


class EnvOptions(Settings):
    """The `[env]` table. An environment's subclass adds its options, which appear in the form."""

    name: str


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

    def picture(self, reveal: bool) -> str:
        """The state as HTML for Play; hidden state only if `reveal`."""
        return ""


ScriptedPolicy = Callable[[Any, Random], str]  # (the environment's own Episode, randomness) -> reply


class Environment(ABC):
    Options: ClassVar[type[EnvOptions]]
    description: ClassVar[str]
    reply_hint: ClassVar[str] = ""  # tells a person in Play what to type

    def __init__(self, options: Any) -> None:
        self.options = options

    @property
    @abstractmethod
    def layers(self) -> Mapping[str, Layer]: ...

    @property
    @abstractmethod
    def train_size(self) -> int:
        """Training problems in one epoch."""

    @abstractmethod
    def problem(self, split: Split, index: int) -> Problem:
        """Problems of different splits never share a seed."""

    @abstractmethod
    def reset(self, seed: int) -> Episode: ...

    def replay(self, problem: Problem) -> Episode:
        episode = self.reset(problem.seed)
        for number, reply in enumerate(problem.history):
            if episode.done:
                raise InputError(f"history has {len(problem.history)} replies; the episode ends after {number}")
            episode.step(reply)
        return episode

    def problem_from_row(self, row: Mapping[str, Any]) -> Problem:
        """The problem that a line of `grpo-lab score` input names."""
        seed, history = row.get("seed"), row.get("history", [])
        if type(seed) is not int:
            raise InputError("seed must be a whole number")
        if not isinstance(history, list) or not all(isinstance(text, str) for text in history):
            raise InputError("history must be a list of earlier replies, each as text")
        return Problem(seed, tuple(map(Reply, history)))

    def score_group(self, replies: Sequence[Sequence[Reply]]) -> Mapping[str, Sequence[float | None]]:
        """Layers that compare a training group's rollouts with each other: a score for each rollout."""
        return {}

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        """`random`, `heuristic`, `oracle` and each `exploit/NAME`, where the environment has them."""
        return {}

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        """Candidates that include the best single fixed reply to these problems."""
        return ()

    def demonstration(self, episode: Any) -> str | None:
        """A good reply for the supervised warm start, or None if the environment has none."""
        return None

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        """The environment's own measures of a policy, shown beside the return."""
        return {}


def weighted_total(layers: Mapping[str, float | None], weights: Mapping[str, float]) -> float:
    return sum(weights[name] * score for name, score in layers.items() if score is not None)


def prompt_text(prompt: Prompt) -> str:
    """A prompt as a person reads it."""
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(_content_text(message["content"]) for message in prompt)


def _content_text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text", f"[{part['type']}]") for part in content)
