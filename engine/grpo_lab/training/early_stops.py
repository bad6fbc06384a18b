"""Ending a stage before its last step. Each rule reads the run's logs alone, so a resume decides the same."""

import math
from typing import NamedTuple

from grpo_lab.core.files import read_records
from grpo_lab.runs.log_tail import Columns, read_columns
from grpo_lab.runs.run import Run
from grpo_lab.training.curriculum import Curriculum
from grpo_lab.training.schedule import COOLDOWN_SHARE


class EarlyStop(NamedTuple):
    last_step: int
    reason: str


def warm_start_stop(run: Run) -> EarlyStop | None:
    """It goes on past the plateau while its rate falls to 0, which is when much of the gain comes."""
    step = _plateau(read_columns(run.warm_start_validation_log), "loss", -1, run.config.warm_start.patience)
    if step is None:
        return None
    reason = f"The warm start's validation loss had stopped falling by step {step:,}, so it wound down from there."
    return EarlyStop(math.ceil(step / (1 - COOLDOWN_SHARE)), reason)


def grpo_stop(run: Run, curriculum: Curriculum) -> EarlyStop | None:
    return _without_gradient(run, curriculum) or _reward_plateau(run)


def _reward_plateau(run: Run) -> EarlyStop | None:
    patience = 0 if run.extended_at is not None else run.config.train.patience  # further steps were asked for by name
    step = _plateau(read_columns(run.validation_log), "reward", 1, patience)
    if step is None:
        return None
    checks = "check" if patience == 1 else f"{patience} checks"
    return EarlyStop(step, f"GRPO stopped itself at step {step:,}: the last {checks} on validation found no new best.")


def _plateau(log: Columns, name: str, sign: int, patience: int) -> int | None:
    """The step of the first check that made `patience` in a row without a new best."""
    if not patience:
        return None
    best, misses = -math.inf, 0
    for step, value in zip(log.values("step"), sign * log.values(name), strict=True):
        if value > best:
            best, misses = value, 0
        else:
            misses += 1
        if misses == patience:
            return int(step)
    return None


def _without_gradient(run: Run, curriculum: Curriculum) -> EarlyStop | None:
    train, log = run.config.train, read_columns(run.metrics_log())
    window = train.max_idle_steps
    if not window or train.entropy_coef or curriculum.number < len(run.config.stages):
        return None  # the bonus has a gradient of its own, and a later stage may have signal
    if curriculum.threshold is not None:
        window += train.eval_steps  # the next check may raise the difficulty
    if log.rows < window or log.mean("groups/wasted_ratio", window) != 1:
        return None
    changes = [record["step"] for record, _ in read_records(run.curriculum_log)]
    if log.rows - max([run.extended_at or 0, *changes]) < window:
        return None
    reward = log.mean("reward", window)
    advice = "If that is the most it can earn, it has learnt the task. If not, it needs a warm start or easier problems"
    reason = (
        f"GRPO stopped itself at step {log.rows:,}: for {window} steps all replies to a prompt earned the same, so "
        f"there was no gradient. The mean reward was {reward:.3g}. {advice}."
    )
    return EarlyStop(log.rows, reason)
