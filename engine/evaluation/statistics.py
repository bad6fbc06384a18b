"""Paired intervals. The unit is the problem or episode, which both policies met."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from pydantic import BaseModel


class Interval(BaseModel):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.3f} [{self.low:+.3f}, {self.high:+.3f}]"


def paired_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Student's 95% interval on the mean of `first - second`."""
    from scipy.special import stdtrit  # slow to import, and most commands only read results

    differences = [a - b for a, b in zip(first, second, strict=True)]
    mean = fmean(differences)
    margin = float(stdtrit(len(differences) - 1, 0.975)) * stdev(differences) / math.sqrt(len(differences))
    return Interval(mean=mean, low=mean - margin, high=mean + margin)
