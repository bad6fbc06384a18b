"""How many steps training gets, its own number or as many as fit a time budget, and each one's stage and rate."""

import math
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import fmean

from grpo_lab.config.sections import Train

RECENT_STEPS = 20
RATE_CURVE_POINTS = 10**6
WARMUP_STEPS = 5
COOLDOWN_SHARE = 0.4


class Schedule:
    def __init__(
        self,
        steps: int,
        seconds_left: Callable[[], float] | None = None,
        overhead: float = 0.0,
        stages: Sequence[tuple[int, float]] = (),
        extended_at: int | None = None,
    ) -> None:
        """`overhead` is the seconds a step of work that is done between steps.

        A stage is its length and its rate as a multiple of the run's. Stages are stretched alike to fill the steps.
        The steps after `extended_at` were added to a finished run. They repeat its last stage, with a fresh rate curve.
        """
        self.steps = self.most_steps = steps
        self.seconds_left, self.overhead, self.stages = seconds_left, overhead, stages or [(1, 1.0)]
        self.extended_at = extended_at
        self.is_plain = not (seconds_left or stages or extended_at)
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)

    def replan(self, done: int, step_seconds: float) -> None:
        if self.seconds_left:
            self._recent.append(step_seconds)
            still_fit = max(0, int(self.seconds_left() / (fmean(self._recent) + self.overhead)))
            self.steps = min(self.most_steps, done + still_fit)

    def end_by(self, step: int) -> None:
        self.most_steps = min(self.most_steps, step)
        self.steps = min(self.steps, step)

    def stage_after(self, done: int) -> int:
        """The place among the stages of the step that follows `done` steps."""
        return min(bisect(self._edges(), done) - 1, len(self.stages) - 1)

    def rate_after(self, done: int, train: Train) -> float:
        """The learning rate of the step that follows `done` steps."""
        if self.is_plain:
            return train.learning_rate * _share_of_peak_rate(done, self.steps, train)
        # Lengths differ and may change, so a fine curve is read at the share of the stage that is done.
        stage = self.stage_after(done)
        start, end = self._edges()[stage : stage + 2]
        progress = min(1, (done - start) / max(1, end - start))
        share = _share_of_peak_rate(progress * RATE_CURVE_POINTS, RATE_CURVE_POINTS, train)
        return train.learning_rate * (self.stages[stage][1] * share)

    def _edges(self) -> list[int]:
        if self.extended_at:
            return [0] * (len(self.stages) - 1) + [self.extended_at, self.steps]
        lengths = list(accumulate((length for length, _ in self.stages), initial=0))
        return [round(self.steps * length / lengths[-1]) for length in lengths]


class OpenEndedSchedule(Schedule):
    """The rate holds at its peak until the last steps, so their number need not be known until they begin."""

    def rate_after(self, done: int, train: Train) -> float:
        cooling = (self.steps - done) / (COOLDOWN_SHARE * max(1, self.steps))
        return train.learning_rate * max(0.0, min(1.0, (done + 1) / WARMUP_STEPS, cooling))


def _share_of_peak_rate(done: float, steps: int, train: Train) -> float:
    """The curves that transformers has under these names."""
    if train.lr_scheduler_type == "constant":
        return 1.0
    warmup = math.ceil(steps * train.warmup_ratio)
    if done < warmup:
        return done / warmup
    falling = max(1, steps - warmup)
    if train.lr_scheduler_type == "linear":
        return max(0.0, (steps - done) / falling)
    if train.lr_scheduler_type == "cosine":
        return 0.5 * (1 + math.cos(math.pi * ((done - warmup) / falling)))
    return 1.0
