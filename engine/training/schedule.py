"""How many steps training gets, its own number or as many as fit a time budget, and which stage each falls in."""

from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import fmean

RECENT_STEPS = 20


class Schedule:
    def __init__(
        self,
        steps: int,
        seconds_left: Callable[[], float] | None = None,
        overhead: float = 0.0,
        stages: Sequence[tuple[int, float]] = (),
    ) -> None:
        """`overhead` is the seconds a step of work that is done between steps.

        A stage is its length and its rate as a multiple of the run's. Stages are stretched alike to fill the steps.
        """
        self.steps = self.most_steps = steps
        self.seconds_left, self.overhead, self.stages = seconds_left, overhead, stages or [(1, 1.0)]
        self.is_plain = not (seconds_left or stages)
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)

    def replan(self, done: int, step_seconds: float) -> None:
        if self.seconds_left:
            self._recent.append(step_seconds)
            still_fit = max(0, int(self.seconds_left() / (fmean(self._recent) + self.overhead)))
            self.steps = min(self.most_steps, done + still_fit)

    def stage_after(self, done: int) -> int:
        """The place among the stages of the step that follows `done` steps."""
        return min(bisect(self._edges(), done) - 1, len(self.stages) - 1)

    def rate_after(self, done: int, curve: Callable[[float], float]) -> float:
        """As a multiple of the run's. `curve` maps the share of a stage that is done to the share of its rate."""
        stage = self.stage_after(done)
        start, end = self._edges()[stage : stage + 2]
        return self.stages[stage][1] * curve(min(1, (done - start) / max(1, end - start)))

    def _edges(self) -> list[int]:
        lengths = list(accumulate((length for length, _ in self.stages), initial=0))
        return [round(self.steps * length / lengths[-1]) for length in lengths]
