"""What a policy did on each held-out problem, and what that comes to."""

from collections.abc import Iterable
from functools import cached_property
from statistics import fmean

from pydantic import BaseModel

from engine.evaluation.statistics import pass_at


class Case(BaseModel):
    """A held-out problem as a person reads it."""

    prompt: str
    answer: str | None
    columns: dict[str, str]
    images: list[str] = []  # thumbnails, as data URLs


class Attempt(BaseModel):
    replies: list[str]  # one for each turn
    finished: bool
    layers: dict[str, float | None]
    total: float


class PolicyScore(BaseModel):
    mean: float
    layers: dict[str, float | None]
    figures: dict[str, float]
    reply: str | None = None  # the constant policy's
    pass_at: dict[int, float] = {}  # by k, for a right-or-wrong task; at 1 it is the success rate


class Trial(BaseModel):
    attempts: list[list[Attempt]]  # for each problem, each sample's
    figures: dict[str, float]
    reply: str | None = None

    @cached_property
    def totals(self) -> list[float]:
        return [fmean(each.total for each in samples) for samples in self.attempts]

    @cached_property
    def layers(self) -> dict[str, list[float | None]]:
        return {
            name: [_mean_where_given(each.layers[name] for each in samples) for samples in self.attempts]
            for name in self.attempts[0][0].layers
        }

    @property
    def score(self) -> PolicyScore:
        means = {name: _mean_where_given(scores) for name, scores in self.layers.items()}
        return PolicyScore(mean=fmean(self.totals), layers=means, figures=self.figures, reply=self.reply)

    def pass_at(self, layer: str) -> dict[int, float]:
        """For k of 1, 2, 4 and so on up to all samples, over the problems that the layer applies to."""
        scores = ([each.layers[layer] for each in samples] for samples in self.attempts)
        successes = [sum((score or 0) >= 1 for score in each) for each in scores if each.count(None) < len(each)]
        samples = len(self.attempts[0])
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        return {k: fmean(pass_at(k, samples, count) for count in successes) for k in ks if successes}


def _mean_where_given(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None
