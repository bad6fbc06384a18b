"""What the app asks, beyond the contract, of each environment that `env.name` can name.

A person's own environment needs none of this: hosted/proxy.py answers for it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Answer, Prompt, Reply, as_text
from grpo_lab.envs.contract import Environment, Episode, Layer, Problem
from grpo_lab.envs.options import EnvOptions
from grpo_lab.rewards.tool_calls import Tools

Fits = Callable[[Prompt, int], bool]  # is this prompt within this many tokens, and the model's context?


@dataclass(frozen=True)
class LoadContext:
    """What loading data needs to know of the run's model and layers. The defaults do without either."""

    quick: bool = False  # read only enough for a preview
    fits: Fits = lambda prompt, limit: True
    # An answer as a right reply. Only the layers know whether a list is one answer or several.
    write_answer: Callable[[Answer, Tools], str] = lambda answer, tools: as_text(answer)


class KnownAnswer(NamedTuple):
    place: str  # like "row 7"
    answer: Answer
    choices: Sequence[str]


def replay(env: Environment, problem: Problem) -> Episode:
    episode = env.reset(problem.seed)
    for number, reply in enumerate(problem.history):
        if episode.done:
            raise InputError(f"history has {len(problem.history)} replies; the episode ends after {number}")
        episode.step(reply)
    return episode


class RegisteredEnvironment(Environment):
    """Only `Options` and `description` have no default."""

    # For the form and the preview:

    Options: ClassVar[type[EnvOptions]]
    description: ClassVar[str]

    @classmethod
    def declared_layers(cls, options: Any) -> Mapping[str, Layer] | None:
        """Without reading data or running a person's code; None if that cannot be done."""
        return cls(options).layers

    @classmethod
    def standing_layers(cls) -> Mapping[str, Layer]:
        """Those that it has before any option is set, which the form lists from the start."""
        return cls.declared_layers(cls.Options.model_construct(name="")) or {}

    def table(self) -> list[list[str]]:
        """A header and the first rows of its data."""
        return []

    # For checking a config, and making a run of it:

    difficulties: ClassVar[Sequence[str]] = ()  # values of its `difficulty` option, easiest first

    def resolved_options(self) -> Any:
        """The options after a quick check of what they point at, with guesses filled in."""
        return self.options

    def task_names(self) -> Sequence[str] | None:
        """In its mix of tasks; None if that is not known yet."""
        return None

    def why_no_answers(self) -> str | None:
        """With the remedy. None if its episodes have answers, or may have."""
        return "This environment has none"

    def why_no_demonstrations(self) -> str | None:
        return None

    def answers(self) -> Sequence[KnownAnswer]:
        """Those that are known before any episode is played, to be checked against the layers."""
        return ()

    @classmethod
    def side_files(cls, options: Any) -> Sequence[Path]:
        """Files that its data names, in the data's own folder. A run copies them with it."""
        return ()

    # For Play:

    reply_hint = ""  # tells a person what to type
    versus: ClassVar[Mapping[str, Any]] = {}  # options that make it a game in which two players take turns

    # For rollouts, training and evaluation:

    whole_episodes = False  # what `train.mode` auto means: episodes, or single decisions
    usual_turns = 1  # in an episode, for planning memory
    max_live: int | None = None  # episodes that can be open at once
    repeatable = True  # False if it ignores seeds, which makes comparisons unpaired
    count_tokens_from: int | None = None  # a reply this long needs its token count, even if no model wrote it

    def load(self, context: LoadContext) -> list[str]:
        """Read the data or check the code, before any problem is asked for. Returns notes for the person."""
        return self.prepare() or []

    def replay(self, problem: Problem) -> Episode:
        return replay(self, problem)

    def episode_from_row(self, row: Mapping[str, Any]) -> Episode:
        """The state that a line of `grpo-lab score` input names."""
        seed, history = row.get("seed"), row.get("history", [])
        if type(seed) is not int:
            raise InputError("seed must be a whole number")
        if not isinstance(history, list) or not all(isinstance(text, str) for text in history):
            raise InputError("history must be a list of earlier replies, each as text")
        return self.replay(Problem(seed, tuple(map(Reply, history))))

    def prompt_was_text(self, episode: Any) -> bool:
        """Did the person give as text what the episode shows as messages? Their reward functions get it as text."""
        return False

    def demonstrated(self) -> Sequence[int]:
        """The training problems that have a demonstration."""
        return range(self.train_size)

    def identities(self, problem: Problem) -> set[str]:
        """What marks a problem as the same one in a task with other options, where it may have been trained on."""
        return set()
