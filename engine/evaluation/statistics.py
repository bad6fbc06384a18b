"""Paired intervals. The unit is the problem or episode, which both policies met."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from pydantic import BaseModel


class Interval(BaseModel):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.3f} [{self.low:+.3f}, {self.high:+.3f}]"


def paired_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Student's 95% interval on the mean of `first - second`."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    return _student(fmean(differences), variance(differences) / len(differences), len(differences) - 1)


def unpaired_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Welch's, for an environment that ignores seeds, where the two policies met different worlds."""
    parts = [(variance(scores) / len(scores), len(scores) - 1) for scores in (first, second)]
    spread = sum(part for part, _ in parts)
    freedom = spread**2 / sum(part**2 / count for part, count in parts) if spread else 1
    return _student(fmean(first) - fmean(second), spread, freedom)


def _student(mean: float, variance_of_mean: float, freedom: float) -> Interval:
    from scipy.special import stdtrit  # slow to import, and most commands only read results

    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(variance_of_mean)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)
