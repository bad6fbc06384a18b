"""What a policy did on each held-out problem, and what that comes to."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from statistics import fmean

from pydantic import BaseModel

from grpo_lab.evaluation.statistics import pass_at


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
    stand_ins: dict[str, float] = {}  # what the total counts for each score that is missing though its layer applies
    total: float

    def counted(self, layer: str) -> float | None:
        return self.stand_ins.get(layer, self.layers[layer])


class PolicyScore(BaseModel):
    mean: float
    layers: dict[str, float | None]
    figures: dict[str, float]
    reply: str | None = None  # the constant policy's
    missing: dict[str, int] = {}  # scores, by layer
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
            name: [_mean_where_given(each.counted(name) for each in samples) for samples in self.attempts]
            for name in self.attempts[0][0].layers
        }

    @property
    def score(self) -> PolicyScore:
        means = {name: _mean_where_given(scores) for name, scores in self.layers.items()}
        mean = fmean(self.totals)
        return PolicyScore(mean=mean, layers=means, figures=self.figures, reply=self.reply, missing=self.missing)

    @property
    def missing(self) -> dict[str, int]:
        return dict(Counter(name for samples in self.attempts for each in samples for name in each.stand_ins))

    def pass_at(self, layer: str) -> dict[int, float]:
        """For k of 1, 2, 4 and so on up to all samples, over the problems that the layer applies to."""
        successes = []
        for attempts, mean in zip(self.attempts, self.layers[layer], strict=True):
            if mean is not None:
                successes.append(sum((each.layers[layer] or 0) >= 1 for each in attempts))
        samples = len(self.attempts[0])
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        return {k: fmean(pass_at(k, samples, count) for count in successes) for k in ks if successes}


def _mean_where_given(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None
