"""The sandbox's side of a hosted environment: it keeps the episodes, and hands out numbers for them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from random import Random
from typing import Any, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Answer, Prompt, Reply
from grpo_lab.envs.contract import Environment, Episode, Layer, Outcome
from grpo_lab.envs.hosted.conformance import Report, check, has_answers
from grpo_lab.envs.hosted.facts import Facts
from grpo_lab.envs.play import Move, moves_of, picture_of
from grpo_lab.envs.registered import LoadContext


class Snapshot(NamedTuple):
    handle: int
    prompt: Prompt | None  # None once the episode is done
    answer: Answer | None
    choices: Sequence[str]
    columns: Mapping[str, Any] | None
    task: str | None


class Host:
    def __init__(self, build: Callable[[Any], Environment], options: Any) -> None:
        self.env = build(options)
        self.episodes: dict[int, Episode] = {}
        self.handles = count()
        self.facts = Facts()
        self.is_ready = type(self.env).prepare is Environment.prepare

    def prepare(self, quick: bool) -> list[str]:
        """A person's `prepare` may also take `fits` and `quick`. No prompt is measured here, so all of them fit."""
        prepare: Callable[..., Any] = self.env.prepare
        takes_arguments = bool(inspect.signature(prepare).parameters)
        notes = prepare(LoadContext().fits, quick) if takes_arguments else prepare()
        self.is_ready = True
        if isinstance(notes, str):
            return [notes]
        return [str(note) for note in notes] if isinstance(notes, list | tuple) else []

    def close_environment(self) -> None:
        if self.is_ready:  # else what it would close was never opened
            self.env.close()

    def check(self, compares_problems: bool, seconds: float) -> Report:
        # Only an environment in front of a server has these two.
        max_live = getattr(self.env, "max_live", None)
        may_ignore_seeds = getattr(self.env, "may_ignore_seeds", False)
        return check(self.env, compares_problems, seconds, max_live, may_ignore_seeds)

    def lacks_answers(self) -> bool:
        """As far as can be told without preparing it, which may be slow."""
        return self.is_ready and not has_answers(self.env)

    def layers(self) -> dict[str, Layer]:
        layers = self.env.layers
        if not isinstance(layers, Mapping) or not all(isinstance(layer, Layer) for layer in layers.values()):
            raise InputError('declare layers as a dict, like {"correct": Layer(1.0, "1 for the right answer.")}')
        return dict(layers)

    def train_size(self) -> int:
        return self.env.train_size

    def reply_hint(self) -> str:
        return getattr(self.env, "reply_hint", "")

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self.env, method)(*arguments)

    def picture(self, handle: int, reveal: bool) -> str:
        return picture_of(self.episodes[handle], reveal)

    def moves(self, handle: int) -> Sequence[Move]:
        return moves_of(self.episodes[handle])

    def reset(self, seed: int) -> Snapshot:
        handle = next(self.handles)
        self.episodes[handle] = self.env.reset(seed)
        return self._snapshot(handle)

    def step(self, handle: int, reply: Reply) -> tuple[Outcome, Snapshot]:
        return self.facts.seal(self.episodes[handle].step(reply)), self._snapshot(handle)

    def measure(self, method: str, outcomes: Sequence[Outcome]) -> dict[str, float]:
        return dict(getattr(self.env, method)([self.facts.unseal(outcome) for outcome in outcomes]))

    def close(self, handle: int) -> None:
        self.episodes.pop(handle).close()

    def policy_names(self) -> list[str]:
        return list(self.env.scripted_policies())

    def scripted_reply(self, name: str, handle: int, seed: int) -> str:
        return self.env.scripted_policies()[name](self.episodes[handle], Random(seed))

    def demonstration(self, handle: int) -> str | None:
        return self.env.demonstration(self.episodes[handle])

    def _snapshot(self, handle: int) -> Snapshot:
        episode = self.episodes[handle]
        prompt = None if episode.done else episode.observe()
        return Snapshot(handle, prompt, episode.answer, tuple(episode.choices or ()), episode.columns, episode.task)
