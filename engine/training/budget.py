"""Dividing `train.max_minutes` between the warm start, GRPO and evaluation."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from engine.evaluation.held_out import HeldOut
from engine.rollouts.collector import Actor
from engine.task import Task
from engine.training.reporter import Reporter

WARM_START_SHARE = 0.4
EVALUATION_SHARE = 0.25
TIMING_SHARE = 0.02  # spent on finding out how long evaluation takes
MARGIN = 1.2  # replies may grow longer with training
CLOSING_SECONDS = 2.0
FIRST_PROBE = 8
ADAPTER_PASSES = 3  # start, trained, and the best checkpoint or trained with greedy decoding


class EvaluationCost(NamedTuple):
    """Seconds a problem."""

    one_pass: float
    final: float


def seconds_left(reporter: Reporter, share: float = 1.0, reserved: float = 0.0) -> Callable[[], float] | None:
    minutes = reporter.run.config.train.max_minutes
    if minutes is None:
        return None
    return lambda: 60 * minutes * share - reserved - CLOSING_SECONDS - reporter.seconds_spent


def time_evaluation(task: Task, base: Actor, start: Actor, seconds: float) -> EvaluationCost:
    """Times ever larger batches, which cost less for each problem, for about `seconds`. No score is kept."""
    settings, size = task.config.eval, FIRST_PROBE

    def timed(work: Callable[..., object], *arguments: Actor) -> float:
        began = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - began

    while True:
        held_out = HeldOut(task, settings.model_copy(update={"episodes": min(size, settings.episodes)}))
        one_pass, others = timed(held_out.trial, start), timed(held_out.trial, base) + timed(held_out.baselines)
        count = len(held_out.problems)
        if count < size or count == settings.episodes or 4 * (one_pass + others) > seconds:
            return EvaluationCost(one_pass / count, (ADAPTER_PASSES * one_pass + others) / count)
        size *= 4


def affordable_problems(cost: EvaluationCost, minutes: float) -> int:
    """For the final evaluation, with the first and last validation on as many."""
    return max(2, math.floor(60 * minutes * EVALUATION_SHARE / (cost.final + 2 * cost.one_pass)))
