"""The sandbox's side of a hosted environment: it keeps the episodes, and hands out numbers for them."""

from collections.abc import Callable, Mapping
from itertools import count
from random import Random
from typing import Any, NamedTuple

from engine.envs.contract import Answer, Environment, Episode, Layer, Outcome, Prompt, Reply
from engine.envs.hosted.conformance import Report, check
from engine.errors import InputError


class Snapshot(NamedTuple):
    handle: int
    prompt: Prompt | None  # None once the episode is done
    answer: Answer | None
    columns: Mapping[str, Any] | None
    task: str | None


class Host:
    def __init__(self, build: Callable[[Any], Environment], options: Any) -> None:
        self.env = build(options)
        self.episodes: dict[int, Episode] = {}
        self.handles = count()

    def check(self) -> Report:
        return check(self.env)

    def layers(self) -> dict[str, Layer]:
        layers = self.env.layers
        if not isinstance(layers, Mapping) or not all(isinstance(layer, Layer) for layer in layers.values()):
            raise InputError('declare layers as a dict, like {"correct": Layer(1.0, "1 for the right answer.")}')
        return dict(layers)

    def read(self, attribute: str) -> Any:
        return getattr(self.env, attribute)

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self.env, method)(*arguments)

    def ask_episode(self, handle: int, method: str, *arguments: Any) -> Any:
        return getattr(self.episodes[handle], method)(*arguments)

    def reset(self, seed: int) -> Snapshot:
        handle = next(self.handles)
        self.episodes[handle] = self.env.reset(seed)
        return self._snapshot(handle)

    def step(self, handle: int, reply: Reply) -> tuple[Outcome, Snapshot]:
        return self.episodes[handle].step(reply), self._snapshot(handle)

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
        return Snapshot(
            handle, None if episode.done else episode.observe(), episode.answer, episode.columns, episode.task
        )
