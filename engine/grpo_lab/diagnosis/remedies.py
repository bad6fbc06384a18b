"""Trying remedies on a few problems, in the dry run's worker and within a bounded time.

The likeliest and cheapest come first. One that helps is kept while the next is tried, so all that are offered have
been seen to work together.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from accelerate.state import AcceleratorState

from grpo_lab.config.backends import process_count
from grpo_lab.config.loading import override
from grpo_lab.config.sections import Decoding
from grpo_lab.core.failures import explain
from grpo_lab.diagnosis.findings import longer_limit, more_resamples, warm_start_changes
from grpo_lab.diagnosis.preflight import GROUPS, Measurements
from grpo_lab.diagnosis.probe import Probe, demonstrating_actor, probe, relieved, right_reply_chances
from grpo_lab.diagnosis.trials import SYMPTOMS, Symptom, Trial
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.envs.contract import Problem
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore
from grpo_lab.training import pipeline
from grpo_lab.training.curriculum import Curriculum, Lesson, problems_for_step
from grpo_lab.training.schedule import Schedule

SHORTEST_SECONDS, LONGEST_SECONDS = 120, 600  # for all trials together
SAMPLINGS = 8  # within those bounds, they may take as long as sampling the dry run's groups this many times
WARM_START_SHARE = 0.7  # of the time that is left
FEWEST_WARM_SECONDS = 10
PROBLEMS = ((2.0, 32), (30.0, 16), (math.inf, GROUPS))  # by the most seconds that the dry run's groups took
CHANCE_PROBLEMS = 32
HIGHER_TEMPERATURE = 1.3
MOST_SAMPLES = 32
RESAMPLING_ROUNDS = 4
NO_TIME = "it would have taken too long"


class Outcome(NamedTuple):
    probe: Probe
    remedy: str = ""  # if what was tried is not quite what is offered
    was_cut_short: bool = False


class NotTried(Exception):
    """With the reason."""


class Candidate(NamedTuple):
    remedy: str
    offer: str
    changes: dict[str, Any]
    symptoms: Sequence[Symptom]  # which it may relieve
    attempt: Callable[[dict[str, Any]], Outcome]  # gets all the changes that are in force

    @property
    def trains(self) -> bool:
        return "warm_start.steps" in self.changes


def try_remedies(
    run: Run, task: Task, base: Policy, measured: Measurements, symptoms: list[Symptom], settled: dict[str, Any]
) -> list[Trial]:
    """`settled` are changes that are offered whatever the trials show."""
    with closing(Curriculum(run, task, Schedule(1))) as curriculum:
        return _Trials(run, task, base, curriculum.lesson_after(0), measured, settled).run_all(symptoms)


class _Trials:
    def __init__(
        self, run: Run, task: Task, base: Policy, lesson: Lesson, measured: Measurements, settled: dict[str, Any]
    ) -> None:
        self.run, self.task, self.base, self.lesson, self.measured = run, task, base, lesson, measured
        self.config, self.kept = run.config, dict(settled)
        self.problems = self._choose_problems(next(n for most, n in PROBLEMS if measured.sampling_seconds <= most))
        self.start = pipeline.start_policy(run, base)
        self.has_seen_signal = measured.has_seen_signal
        self.before = self._probe(self.start, self.kept)
        seconds = min(LONGEST_SECONDS, max(SHORTEST_SECONDS, SAMPLINGS * measured.sampling_seconds))
        self.deadline = time.monotonic() + seconds

    def run_all(self, symptoms: list[Symptom]) -> list[Trial]:
        trials = []
        for candidate in self._candidates():
            tried_for = [symptom for symptom in symptoms if symptom in candidate.symptoms]
            if not tried_for:
                continue
            trials.append(self._try(candidate, tried_for))
            symptoms = [symptom for symptom in symptoms if symptom not in trials[-1].helped]
            if trials[-1].helped and candidate.trains:
                break  # GRPO will meet another model, of which further trials on this one say nothing
        return trials

    def _try(self, candidate: Candidate, tried_for: list[Symptom]) -> Trial:
        trial = Trial(remedy=candidate.remedy, offer=candidate.offer, changes=candidate.changes, tried_for=tried_for)
        try:
            outcome = candidate.attempt(self.kept | candidate.changes)
        except NotTried as reason:
            return trial.model_copy(update={"why_not_tried": str(reason)})
        except (RuntimeError, MemoryError, FloatingPointError) as error:
            cause = explain(error)
            if cause.kind == "unexpected":
                raise
            return trial.model_copy(update={"why_not_tried": f"its trial failed ({cause.cause.removesuffix('.')})"})
        trial.remedy, trial.was_cut_short = outcome.remedy or trial.remedy, outcome.was_cut_short
        trial.problems, trial.before, trial.after = len(self.problems), self.before.shares(), outcome.probe.shares()
        helped = relieved(self.before, outcome.probe, self.task.env.repeatable)
        if candidate.trains and trial.after.reward < trial.before.reward:
            helped = []  # imitation can do lasting harm, so a fall counts even if it may be chance
        trial.helped = [symptom for symptom in tried_for if symptom in helped]
        if trial.helped:
            self.kept |= candidate.changes
            self.before = outcome.probe
        return trial

    def _candidates(self) -> Iterator[Candidate]:
        config, sampling = self.config, self.config.sampling
        changes: dict[str, Any]
        if self.measured.has_demonstrations:
            offer = "Warm-start on the task's right replies."
            yield Candidate("a warm start", offer, warm_start_changes(config), SYMPTOMS, self._demonstrations)

        cut_off = self.before.shares().cut_off
        longer = longer_limit(config, cut_off)
        if cut_off and longer > sampling.max_completion_length and not self.kept:
            changes = {"sampling.max_completion_length": longer}
            attempt = partial(self._sampling, cost=longer / sampling.max_completion_length)
            yield Candidate(f"a limit of {longer} tokens", "Allow longer replies.", changes, SYMPTOMS, attempt)

        warmer = 1.0 if sampling.temperature < 1 else HIGHER_TEMPERATURE
        if sampling.temperature == self.lesson.temperature < warmer:  # a stage may have its own
            offer, attempt = "Sample more widely.", partial(self._sampling, cost=1)
            yield Candidate(
                f"a temperature of {warmer:g}", offer, {"sampling.temperature": warmer}, ["no_signal"], attempt
            )

        if self.has_seen_signal and config.warm_start.source != "best_samples":
            offer, changes = "Replace such groups with fresh prompts.", more_resamples(config)
            yield Candidate("replacement prompts", offer, changes, ["no_signal"], self._resampling)

        more = min(MOST_SAMPLES, 4 * sampling.num_generations)
        if more > sampling.num_generations:
            offer, attempt = "Take more samples.", partial(self._sampling, cost=more / sampling.num_generations)
            yield Candidate(
                f"{more} samples a prompt", offer, {"sampling.num_generations": more}, ["no_signal"], attempt
            )

        if self.has_seen_signal and not config.warm_start.steps:
            offer = "Warm-start on the model's own best samples."
            changes = warm_start_changes(config) | {"warm_start.source": "best_samples"}
            yield Candidate("a warm start on its best samples", offer, changes, SYMPTOMS, self._warm_start)

    def _sampling(self, changes: dict[str, Any], cost: float) -> Outcome:
        self._need(cost * self.before.seconds)
        return Outcome(self._probe(self.start, changes))

    def _resampling(self, changes: dict[str, Any]) -> Outcome:
        """Each group with no signal gives way to fresh ones, as many times as it could in a step."""
        self._need(self.before.seconds)
        env, signal = self.lesson.task.env, list(self.before.signal)
        for attempt in range(RESAMPLING_ROUNDS):
            wasted = [place for place, has_signal in enumerate(signal) if not has_signal]
            if not wasted or self._seconds_left() < self.before.seconds:
                break
            fresh = problems_for_step(env, range(env.train_size), self.config.seed, "trial", attempt, len(signal))
            replacements = self._probe(self.start, changes, fresh[: len(wasted)], seed=1 + attempt)
            for place, has_signal in zip(wasted, replacements.signal, strict=True):
                signal[place] = has_signal
        return Outcome(self.before._replace(signal=signal))

    def _demonstrations(self, changes: dict[str, Any]) -> Outcome:
        task = copy(self.lesson.task)
        task.config = override(self.config, changes)
        taught = probe(self.lesson, self.problems, demonstrating_actor(task), samples=2).shares().reward
        own = self.before.shares().reward
        if taught <= own:
            raise NotTried(f"the task's right replies earn {taught:z.2f}, and the model's own {own:z.2f}")
        self.before = self.before._replace(chance=self._chances(self.start))
        return self._warm_start(changes)

    def _warm_start(self, changes: dict[str, Any]) -> Outcome:
        """Through the training code, as a scratch run in this process whose time budget is the trial's."""
        seconds = WARM_START_SHARE * self._seconds_left()
        self._need(max(FEWEST_WARM_SECONDS, self.before.seconds) / (1 - WARM_START_SHARE))
        alone = {"backend.processes": 1, "backend.parallel": "auto", "backend.tensor_parallel": 1}
        budget = {"train.max_minutes": seconds / 60, "warm_start.time_share": 1.0}
        unchecked = {"warm_start.eval_steps": 0, "warm_start.patience": 0}
        scratch = RunStore(self.run.folder / "trials").create(
            override(self.config, changes | alone | budget | unchecked)
        )
        task = copy(self.task)
        task.config = scratch.config
        if process_count(self.config) > 1:  # Accelerate keeps the group that it was first set up for
            AcceleratorState._reset_state(reset_partial_state=True)
        pipeline.make_start(Reporter(scratch), task, self.base, ProcessGroup())
        steps = scratch.steps_done("warm_start")
        policy = pipeline.start_policy(scratch, self.base)
        after, remedy = self._probe(policy, changes), f"a warm start of {steps} step{'s' * (steps != 1)}"
        if scratch.config.warm_start.source == "best_samples":
            return Outcome(after, f"{remedy} on its best samples")
        return Outcome(after._replace(chance=self._chances(policy)), remedy, steps < changes["warm_start.steps"])

    def _chances(self, policy: Policy) -> list[float]:
        if self.lesson.span.horizon != 1 and self.lesson.task.env.usual_turns > 1:
            return []  # an episode has many right ways through it
        problems = self._choose_problems(CHANCE_PROBLEMS)
        return right_reply_chances(policy, self.lesson.task, problems, self.lesson.temperature)

    def _probe(self, policy: Policy, changes: dict[str, Any], problems: Sequence[Problem] = (), seed: int = 0) -> Probe:
        sampling = override(self.config, {"sampling.temperature": self.lesson.temperature} | changes).sampling
        actor = model_actor(policy, Decoding.of(sampling))
        found = probe(self.lesson, problems or self.problems, actor, sampling.num_generations, seed)
        self.has_seen_signal |= any(found.signal)
        return found

    def _choose_problems(self, count: int) -> list[Problem]:
        """From validation if it has enough, as a warm start would flatter itself on problems that it has met."""
        env = self.lesson.task.env
        available = env.held_out_size("validation")
        if available is None or available >= min(count, 2 * GROUPS):
            return [env.problem("validation", index) for index in range(min(count, available or count))]
        return problems_for_step(env, range(env.train_size), self.config.seed, "probe", 0, count)

    def _need(self, seconds: float) -> None:
        if seconds > self._seconds_left():
            raise NotTried(NO_TIME)

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()
