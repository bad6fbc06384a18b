"""The one contract that serves training, evaluation, Play and scoring.

An environment makes episodes, each deterministic in (seed, history). A single-turn task is an
episode of one step. Nothing here knows about tokens or models.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import (
    Answer,
    Prompt,
    Reply,
    Scores,
)
from grpo_lab.core.settings import Json, Settings, setting

Fits = Callable[[Prompt, int], bool]  # is this prompt within this many tokens, and the model's context?
Split = Literal["train", "validation", "test"]
FIRST_SEED: dict[Split, int] = {"train": 0, "validation": 1_000_000, "test": 2_000_000}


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


class Control(NamedTuple):
    name: str
    choices: Sequence[str]  # the first is the default, and a person may type another


class Move(NamedTuple):
    """A reply that Play offers as a form. Each `<name>` in it is filled from the control of that name."""

    label: str
    reply: str
    controls: Sequence[Control] = ()


class KnownAnswer(NamedTuple):
    place: str  # like "row 7"
    answer: Answer
    choices: Sequence[str]


class EnvOptions(Settings):
    """The `[env]` table. An environment's subclass adds its options, which appear in the form."""

    name: str
    thinking: Literal["auto", "on", "off"] = setting(
        "auto", "Thinking", "For a chat template that has the switch, as Qwen3's does.", advanced=True
    )
    tools: Json[list[dict[str, Any]]] | None = setting(
        None, "Tools", "A JSON list of tool schemas for the chat template.", widget="long", advanced=True
    )
    chat_template_kwargs: Json[dict[str, Any]] | None = setting(
        None, "Chat template arguments", "A JSON object of further ones.", widget="long", advanced=True
    )

    image_options: Json[dict[str, Any]] | None = setting(
        None, "Image options", 'For the model’s image processor, like {"do_image_splitting": false}.', advanced=True
    )

    @property
    def template_arguments(self) -> dict[str, Any]:
        thinking = {} if self.thinking == "auto" else {"enable_thinking": self.thinking == "on"}
        others = {"tools": self.tools, "image_options": self.image_options}
        return (self.chat_template_kwargs or {}) | thinking | {name: value for name, value in others.items() if value}


class Episode(ABC):
    # For the built-in layers and people's reward functions:
    answer: Answer | None = None
    choices: Sequence[str] = ()  # the options' texts, which the prompt letters from A. The answer is then a letter.
    columns: Mapping[str, Any] | None = None
    prompt_was_text = False
    task: str | None = None  # in a mix of tasks, each of which has its own sampling settings and curves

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

    def moves(self) -> Sequence[Move]:
        """What a person can do now, so that they need not type it. It must give no hidden state away."""
        return ()

    def close(self) -> None:  # noqa: B027 (most episodes hold nothing)
        """Let go of any connection or process."""


ScriptedPolicy = Callable[[Any, Random], str]  # (the environment's own Episode, randomness) -> reply


class Environment(ABC):
    Options: ClassVar[type[EnvOptions]]
    description: ClassVar[str]
    reply_hint = ""  # tells a person in Play what to type
    whole_episodes = False  # what `train.mode` auto means: episodes, or single decisions
    usual_turns = 1  # in an episode, for planning memory
    difficulties: ClassVar[Sequence[str]] = ()  # values of its `difficulty` option, easiest first
    tokens_that_matter: int | None = None  # a longer reply must come with its token count, even if no model wrote it
    versus: ClassVar[Mapping[str, Any]] = {}  # options that make it a game in which two players take turns
    max_live: int | None = None  # episodes that can be open at once
    may_ignore_seeds = False
    repeatable = True  # False if it does ignore them, which makes comparisons unpaired

    def __init__(self, options: Any) -> None:
        self.options = options

    @property
    @abstractmethod
    def layers(self) -> Mapping[str, Layer]: ...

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

    @abstractmethod
    def reset(self, seed: int) -> Episode: ...

    def replay(self, problem: Problem) -> Episode:
        episode = self.reset(problem.seed)
        for number, reply in enumerate(problem.history):
            if episode.done:
                raise InputError(f"history has {len(problem.history)} replies; the episode ends after {number}")
            episode.step(reply)
        return episode

    def episode_from_row(self, row: Mapping[str, Any]) -> Episode:
        """The state that a line of `grpo-lab score` input names."""
        seed, history = row.get("seed"), row.get("history", [])
        if type(seed) is not int:
            raise InputError("seed must be a whole number")
        if not isinstance(history, list) or not all(isinstance(text, str) for text in history):
            raise InputError("history must be a list of earlier replies, each as text")
        return self.replay(Problem(seed, tuple(map(Reply, history))))

    def score_group(self, replies: Sequence[Sequence[Reply]]) -> Mapping[str, Sequence[float | None]]:
        """Layers that compare a training group's rollouts with each other: a score for each rollout."""
        return {}

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        """`random`, `heuristic`, `oracle` and each `exploit/NAME`, where the environment has them."""
        return {}

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        """Candidates that include the best single fixed reply to these problems."""
        return ()

    def demonstrated(self) -> Sequence[int]:
        """The training problems that have a demonstration."""
        return range(self.train_size)

    def demonstration(self, episode: Any) -> str | None:
        """A good reply for the supervised warm start, or None if the environment has none."""
        return None

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        """The environment's own measures of a policy, shown beside the return."""
        return {}

    def curves(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        """Measures of a training step to chart, each by `chart's title/curve's name`."""
        return {}

    def task_names(self) -> Sequence[str] | None:
        """In its mix of tasks; None if that is not known yet."""
        return None

    # For environments that come from files or servers:

    @classmethod
    def declared_layers(cls, options: Any) -> Mapping[str, Layer] | None:
        """Without reading data or running a person's code; None if that cannot be done."""
        return cls(options).layers

    @classmethod
    def standing_layers(cls) -> Mapping[str, Layer]:
        """Those that it has before any option is set, which the form lists from the start."""
        return cls.declared_layers(cls.Options.model_construct(name="")) or {}

    @classmethod
    def side_files(cls, options: Any) -> Sequence[Path]:
        """Files that its data names, in the data's own folder. A run copies them with it."""
        return ()

    def resolved_options(self) -> Any:
        """The options after a quick check of what they point at, with guesses filled in."""
        return self.options

    def gaps(self) -> Mapping[str, str]:
        """Which of "answers" and "demonstrations" it lacks, and the remedy."""
        return {"answers": "This environment has none"}

    def answers(self) -> Sequence[KnownAnswer]:
        """Those that are known before any episode is played, to be checked against the layers."""
        return ()

    def identities(self, problem: Problem) -> set[str]:
        """What marks a problem as the same one in a task with other options, where it may have been trained on."""
        return set()

    def table(self) -> list[list[str]]:
        """A header and the first rows, for a preview."""
        return []

    def prepare(self, fits: Fits, quick: bool) -> list[str]:
        """Load and check, before any problem is asked for. Returns notes for the person."""
        return []

    def close(self) -> None:  # noqa: B027 (most environments hold nothing)
        """End any process of its own."""


def check_scores(declared: Mapping[str, Layer], scores: Scores, reply: Reply) -> None:
    for name, score in scores.items():
        if name not in declared:
            raise InputError(f"The environment scored a layer that it does not declare. Add {name!r} to its layers.")
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise InputError(f"Layer {name} gave {score!r}, not a finite number, for the reply {reply.text[:200]!r}.")


def weighted_total(layers: Mapping[str, float | None], weights: Mapping[str, float]) -> float:
    return sum(weights[name] * float(score) for name, score in layers.items() if score is not None)
