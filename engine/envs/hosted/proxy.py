"""An environment whose code runs in a sandbox, behind the ordinary contract."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from random import Random
from typing import Any

from engine.envs.contract import (
    Environment,
    EnvOptions,
    Episode,
    Fits,
    Layer,
    Move,
    Outcome,
    Problem,
    Prompt,
    Reply,
    ScriptedPolicy,
    Split,
)
from engine.envs.hosted.host import Host, Snapshot
from engine.errors import InputError
from engine.sandbox import Sandbox
from engine.settings import setting

CHECK_CALLS = 10  # the conformance check gets this many calls' time


class HostedOptions(EnvOptions):
    difficulty: str | None = setting(
        None, "Difficulty", "Passed on to an environment that has levels. A curriculum changes it.", advanced=True
    )
    timeout: float = setting(
        60.0, "Time limit (s)", "For each reset or step of the environment.", gt=0, le=86_400, advanced=True
    )

    @property
    def difficulty_argument(self) -> dict[str, int | str]:
        level = self.difficulty
        return {} if level is None else {"difficulty": int(level) if level.isdecimal() else level}


class HostedEpisode(Episode):
    def __init__(self, env: "HostedEnvironment", snapshot: Snapshot) -> None:
        self.env, self.snapshot = env, snapshot
        self.answer, self.columns, self.task = snapshot.answer, snapshot.columns, snapshot.task

    @property
    def done(self) -> bool:
        return self.snapshot.prompt is None

    def observe(self) -> Prompt:
        return self.snapshot.prompt or ""

    def step(self, reply: Reply) -> Outcome:
        outcome, self.snapshot = self.env.call("step", self.snapshot.handle, reply)
        return outcome

    def picture(self, reveal: bool) -> str:
        return self.env.call("ask_episode", self.snapshot.handle, "picture", reveal)

    def moves(self) -> Sequence[Move]:
        return self.env.call("ask_episode", self.snapshot.handle, "moves")

    def close(self) -> None:
        if self.env.sandbox.running:  # after a kill there is nothing to close, and an error to report
            with suppress(InputError):
                self.env.call("close", self.snapshot.handle)


class HostedEnvironment(Environment):
    whole_episodes = True

    @staticmethod
    @abstractmethod
    def build(options: Any) -> Environment:
        """The real environment. It is called in the sandbox."""

    @cached_property
    def sandbox(self) -> Sandbox:
        return Sandbox("the environment", Host, type(self).build, self.options)

    def call(self, method: str, *arguments: Any, calls: int = 1) -> Any:
        return self.sandbox.call(method, *arguments, seconds=self.options.timeout * calls, what="The environment")

    def prepare(self, fits: Fits, quick: bool) -> list[str]:
        report = self.call("check", calls=CHECK_CALLS)
        if report.problems:
            raise InputError("The environment fails the conformance check:\n- " + "\n- ".join(report.problems))
        self.repeatable, self.max_live, self.usual_turns = report.repeatable, report.max_live, report.turns
        self.reply_hint = self.call("read", "reply_hint")
        return report.notes

    def close(self) -> None:
        self.sandbox.close()

    @cached_property
    def layers(self) -> Mapping[str, Layer]:
        return self.declared_layers(self.options) or self.call("layers")

    def gaps(self) -> Mapping[str, str]:
        return {}

    @cached_property
    def train_size(self) -> int:
        return self.call("read", "train_size")

    def held_out_size(self, split: Split) -> int | None:
        return self.call("ask", "held_out_size", split)

    def problem(self, split: Split, index: int) -> Problem:
        return self.call("ask", "problem", split, index)

    def reset(self, seed: int) -> HostedEpisode:
        return HostedEpisode(self, self.call("reset", seed))

    def score_group(self, replies: Sequence[Sequence[Reply]]) -> Mapping[str, Sequence[float | None]]:
        return self.call("ask", "score_group", replies)

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        return {name: partial(self._scripted_reply, name) for name in self.call("policy_names")}

    def _scripted_reply(self, name: str, episode: HostedEpisode, rng: Random) -> str:
        return self.call("scripted_reply", name, episode.snapshot.handle, rng.getrandbits(63))

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        return self.call("ask", "constant_replies", problems)

    def demonstration(self, episode: HostedEpisode) -> str | None:
        return self.call("demonstration", episode.snapshot.handle)

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        return self.call("ask", "figures", outcomes)

    def curves(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        return self.call("ask", "curves", outcomes)
