"""Dividing `train.max_minutes` between the warm start, GRPO and evaluation."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from grpo_lab.evaluation.constants import scripts_from
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.rollouts.collector import Actor
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.reporter import Reporter

SAMPLING_SHARE = 0.7  # of the warm start's time, for finding the best samples
FEWEST_GRPO_CHECKS = 3  # with time for fewer, no step could show that it helped
EVALUATION_SHARE = 0.25
TIMING_SHARE = 0.02  # spent on finding out how long evaluation takes
MARGIN = 1.2  # replies may grow longer with training
CLOSING_SECONDS = 2.0
FIRST_PROBE = 8
ADAPTER_PASSES = 3  # start, the last checkpoint, and the recommended one or a pass with greedy decoding
T = TypeVar("T")


class EvaluationCost(NamedTuple):
    """Seconds a problem."""

    one_pass: float
    final: float

    @property
    def without_grpo(self) -> float:
        """The start is then the only trained model."""
        return self.final - (ADAPTER_PASSES - 1) * self.one_pass


def seconds_left(reporter: Reporter, share: float = 1.0, reserved: float = 0.0) -> Callable[[], float] | None:
    minutes = reporter.run.config.train.max_minutes
    if minutes is None:
        return None
    return lambda: 60 * minutes * share - reserved - CLOSING_SECONDS - reporter.seconds_spent


def time_evaluation(task: Task, base: Actor, start: Actor, seconds: float) -> EvaluationCost:
    """Times ever larger batches, which cost less for each problem, for about `seconds`. No score is kept."""
    settings, size = task.config.eval, FIRST_PROBE

    while True:
        held_out = HeldOut(task, settings.model_copy(update={"episodes": min(size, settings.episodes)}))
        one_pass, trial = _timed(held_out.trial, start)
        others = _timed(held_out.trial, base)[0] + _timed(held_out.baselines)[0]
        # The model's own commonest replies are tried as constants too, and each costs about the same.
        constants = scripts_from(trial, held_out.cases(), task.env.constant_replies(held_out.problems))
        one_constant = _timed(held_out.constant_trial, constants[0])[0] if constants else 0.0
        count = len(held_out.problems)
        if count < size or count == settings.episodes or 4 * (one_pass + others + one_constant) > seconds:
            final = ADAPTER_PASSES * one_pass + others + len(constants) * one_constant
            return EvaluationCost(one_pass / count, final / count)
        size *= 4


def _timed(work: Callable[..., T], *arguments: object) -> tuple[float, T]:
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def affordable_problems(cost: EvaluationCost, minutes: float) -> int:
    """For the final evaluation, with the first and last validation on as many."""
    return max(2, math.floor(60 * minutes * EVALUATION_SHARE / (cost.final + 2 * cost.one_pass)))
