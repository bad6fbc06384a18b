"""How many steps a stage gets: its own number or, under a time budget, as many as still fit."""

from collections import deque
from collections.abc import Callable
from statistics import fmean

RECENT_STEPS = 20


class Schedule:
    def __init__(self, steps: int, seconds_left: Callable[[], float] | None = None, overhead: float = 0.0) -> None:
        """`overhead` is the seconds a step of work that is done between steps."""
        self.steps = self.most_steps = steps
        self.seconds_left, self.overhead = seconds_left, overhead
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)

    def replan(self, done: int, step_seconds: float) -> None:
        if self.seconds_left:
            self._recent.append(step_seconds)
            still_fit = max(0, int(self.seconds_left() / (fmean(self._recent) + self.overhead)))
            self.steps = min(self.most_steps, done + still_fit)
