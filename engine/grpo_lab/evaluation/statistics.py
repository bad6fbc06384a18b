"""Intervals on a difference between policies. The unit is the problem or episode, never the sample."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

TIE_DIGITS = 9
NORMAL_95 = 1.959964


class Interval(BaseModel):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+z.3f} [{self.low:+z.3f}, {self.high:+z.3f}]"

    def __neg__(self) -> "Interval":
        return Interval(mean=-self.mean, low=-self.high, high=-self.low)

    @property
    def direction(self) -> int:
        """1 if all of it is above zero, -1 if all is below, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)


class Tally(BaseModel):
    wins: int
    ties: int
    losses: int

    def __str__(self) -> str:
        return f"{self.wins} / {self.ties} / {self.losses}"


def difference(first: Sequence[float], second: Sequence[float], paired: bool) -> Interval:
    return paired_interval(first, second) if paired else unpaired_interval(first, second)


def paired_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Student's 95% interval on the mean of `first - second`, widened as far as the differences are tied.

    With right-or-wrong scores most differences are 0, and Student's alone calls 4 wins in 100 "better". As
    Agresti and Min do for paired proportions, the variance gets half a win and half a loss of the usual size.
    """
    differences = np.subtract(first, second)
    rounded, count = differences.round(TIE_DIGITS), len(differences)
    tied = (np.unique(rounded, return_counts=True)[1].max() - 1) / (count - 1)
    usual_square = (rounded**2).sum() / max(1, np.count_nonzero(rounded))
    variance = differences.var(ddof=1) + tied * usual_square / (count - 1)
    return _student(differences.mean(), variance / count, count - 1)


def unpaired_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Welch's, for scores that come from different worlds."""
    parts = [(float(np.var(scores, ddof=1)) / len(scores), len(scores) - 1) for scores in (first, second)]
    spread = sum(part for part, _ in parts)
    freedom = spread**2 / sum(part**2 / count for part, count in parts) if spread**2 else 1
    return _student(float(np.mean(first) - np.mean(second)), spread, freedom)


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's 95% interval on one policy's mean."""
    return _student(float(np.mean(values)), float(np.var(values, ddof=1)) / len(values), len(values) - 1)


def share_interval(values: Sequence[float]) -> Interval:
    """Wilson's 95% interval on one policy's success rate. Unlike Student's, it is not empty at 0% and 100%."""
    share, count = float(np.mean(values)), len(values)
    spread = NORMAL_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return Interval(mean=share, low=max(0.0, centre - margin), high=min(1.0, centre + margin))


def tally(first: Sequence[float], second: Sequence[float]) -> Tally:
    signs = np.sign(np.subtract(first, second).round(TIE_DIGITS)).tolist()
    return Tally(wins=signs.count(1), ties=signs.count(0), losses=signs.count(-1))


def pass_at(k: int, samples: int, successes: int) -> float:
    """The chance that k of these samples, taken at random, include a success. It is unbiased for fresh ones."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _student(mean: float, variance_of_mean: float, freedom: float) -> Interval:
    from scipy.special import stdtrit  # slow to import, and most commands only read results

    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(variance_of_mean)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)
