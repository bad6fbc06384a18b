"""An environment whose code runs in a sandbox, behind the ordinary contract."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from random import Random
from typing import Any

from grpo_lab.core.errors import InputError, Stopped
from grpo_lab.core.messages import Prompt, Reply
from grpo_lab.core.settings import setting
from grpo_lab.envs.contract import Environment, Episode, Layer, Outcome, Problem, ScriptedPolicy, Split
from grpo_lab.envs.hosted.host import Host, Snapshot
from grpo_lab.envs.options import RowsOptions
from grpo_lab.envs.play import Move
from grpo_lab.envs.registered import LoadContext, RegisteredEnvironment
from grpo_lab.process.sandbox import Sandbox

CHECK_CALLS = 10  # prepare() and the conformance check each get this many calls' time


class HostedOptions(RowsOptions):
    difficulty: str | None = setting(
        None, "Difficulty", "Passed on to an environment that has levels. A curriculum changes it.", advanced=True
    )
    timeout: float = setting(
        60.0, "Time limit (s)", "For each reset or step of the environment.", gt=0, le=86_400, advanced=True
    )
    hold_out: bool = setting(
        True, "Hold problems out", "Off trains on one problem or a few, and evaluates nothing.", advanced=True
    )

    @property
    def difficulty_argument(self) -> dict[str, int | str]:
        level = self.difficulty
        if level is None:
            return {}
        return {"difficulty": int(level) if level.isdecimal() else level}


class HostedEpisode(Episode):
    def __init__(self, env: "HostedEnvironment", snapshot: Snapshot) -> None:
        self.env = env
        self._show(snapshot)

    def _show(self, snapshot: Snapshot) -> None:
        self.snapshot, self.task = snapshot, snapshot.task
        self.answer, self.choices, self.columns = snapshot.answer, snapshot.choices, snapshot.columns

    @property
    def done(self) -> bool:
        return self.snapshot.prompt is None

    def observe(self) -> Prompt:
        return self.snapshot.prompt or ""

    def step(self, reply: Reply) -> Outcome:
        outcome, snapshot = self.env.call("step", self.snapshot.handle, reply)
        self._show(snapshot)
        return outcome

    def picture(self, reveal: bool) -> str:
        return self.env.call("picture", self.snapshot.handle, reveal)

    def moves(self) -> Sequence[Move]:
        return self.env.call("moves", self.snapshot.handle)

    def close(self) -> None:
        if self.env.sandbox.running:  # after a kill there is nothing to close, and an error to report
            with suppress(InputError):
                self.env.call("close", self.snapshot.handle)


class HostedEnvironment(RegisteredEnvironment):
    whole_episodes = True
    is_prepared = False  # in the sandbox that is running

    @staticmethod
    @abstractmethod
    def build(options: Any) -> Environment:
        """The real environment. It is called in the sandbox."""

    @cached_property
    def sandbox(self) -> Sandbox:
        return Sandbox("the environment", Host, type(self).build, self.options)

    def call(self, method: str, *arguments: Any, calls: int = 1) -> Any:
        if not (self.is_prepared and self.sandbox.running):  # as for scoring alone, or after a kill
            self._prepare_in_sandbox(quick=False)
        return self._call_as_it_is(method, *arguments, calls=calls)

    def _call_as_it_is(self, method: str, *arguments: Any, calls: int = 1) -> Any:
        self.is_prepared = self.is_prepared and self.sandbox.running
        return self.sandbox.call(method, *arguments, seconds=self.options.timeout * calls, what="The environment")

    def _prepare_in_sandbox(self, quick: bool) -> list[str]:
        notes = self._call_as_it_is("prepare", quick, calls=CHECK_CALLS)
        self.is_prepared = True
        return notes

    def load(self, context: LoadContext) -> list[str]:
        notes = self._prepare_in_sandbox(context.quick)
        # A stored run of an earlier format goes on, whatever its problems.
        compares_problems = self.options.hold_out and not self.options.run_format
        report = self.call("check", compares_problems, self.options.timeout, calls=CHECK_CALLS)
        if report.problems:
            raise InputError("The environment fails the conformance check:\n- " + "\n- ".join(report.problems))
        self.repeatable, self.max_live, self.usual_turns = report.repeatable, report.max_live, report.turns
        self.reply_hint = self.call("reply_hint")
        return [*notes, *report.notes]

    def close(self) -> None:
        try:
            if self.sandbox.running:
                self._call_as_it_is("close_environment")
        except (InputError, Stopped) as error:  # it must not undo finished work, or hide an earlier error
            logging.getLogger(__name__).warning("The environment's close() did not finish. %s", error)
        finally:
            self.sandbox.close()

    @cached_property
    def layers(self) -> Mapping[str, Layer]:
        return self.declared_layers(self.options) or self._call_as_it_is("layers")

    def why_no_answers(self) -> str | None:
        if self.options.run_format or not self._call_as_it_is("lacks_answers", calls=CHECK_CALLS):
            return None
        return "This environment's episodes have none. Set `answer` on each, or take the layer out"

    @cached_property
    def train_size(self) -> int:
        return self.call("train_size")

    def held_out_size(self, split: Split) -> int | None:
        return self.call("ask", "held_out_size", split) if self.options.hold_out else 0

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
        return self.call("measure", "figures", outcomes)

    def curves(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        return self.call("measure", "curves", outcomes)
