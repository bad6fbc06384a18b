"""What a policy did on each held-out problem, and what that comes to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from statistics import fmean

from pydantic import BaseModel

from grpo_lab.core.messages import Scores
from grpo_lab.envs.scores import weighted_total
from grpo_lab.evaluation.statistics import pass_at


class Case(BaseModel):
    """A held-out problem as a person reads it."""

    prompt: str
    answer: str | None
    columns: dict[str, str]
    images: list[str] = []  # thumbnails, as data URLs


class Attempt(BaseModel):
    replies: list[str]  # one for each turn
    observations: list[str] = []  # what each turn after the first showed that was new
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
    macro_f1: float | None = None  # for labels
    slot_f1: float | None = None  # for JSON


class Trial(BaseModel):
    attempts: list[list[Attempt]]  # for each problem, each sample's
    figures: dict[str, float]
    reply: str | None = None
    note: str | None = None  # how a rival was set up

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

    @property
    def cut_off_share(self) -> float:
        return fmean(not each.finished for samples in self.attempts for each in samples)

    def successes(self, layer: str) -> list[int]:
        """How many samples succeeded, on each problem that the layer applies to."""
        successes = []
        for attempts, mean in zip(self.attempts, self.layers[layer], strict=True):
            if mean is not None:
                successes.append(sum((each.layers[layer] or 0) >= 1 for each in attempts))
        return successes

    def pass_at(self, layer: str) -> dict[int, float]:
        """For k of 1, 2, 4 and so on up to all samples."""
        successes, samples = self.successes(layer), len(self.attempts[0])
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        return {k: fmean(pass_at(k, samples, count) for count in successes) for k in ks if successes}


def _mean_where_given(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None


class ScoresSeen(BaseModel):
    """The scores of every policy on one list of problems, which decide what a missing score counts as.

    A reply must gain nothing by going unscored. So a missing score takes the worst that its layer gave to anyone, and
    never one that beats 0. A mean would not do: a policy could then pass on the problems that it gets wrong. A layer
    that scored no reply to a problem does not apply there.
    """

    lowest: dict[str, float] = {}
    highest: dict[str, float] = {}
    problems: dict[str, set[int]] = {}  # the numbers of those that each layer applies to

    def add(self, problem: int, scores: Scores) -> None:
        for name, score in scores.items():
            if score is not None:
                self.lowest[name] = min(self.lowest.get(name, 0.0), score)
                self.highest[name] = max(self.highest.get(name, 0.0), score)
                self.problems.setdefault(name, set()).add(problem)

    def add_trial(self, trial: Trial) -> None:
        for problem, samples in enumerate(trial.attempts):
            for attempt in samples:
                self.add(problem, attempt.layers)

    def stand_ins(self, problem: int, scores: Scores, weights: Mapping[str, float]) -> dict[str, float]:
        """A value for each score that is missing though its layer applies."""
        values = {}
        for name, weight in weights.items():
            if scores.get(name) is None and problem in self.problems.get(name, ()):
                values[name] = self.highest[name] if weight < 0 else self.lowest[name]
        return values

    def totals(self, scores: Sequence[Sequence[Scores]], weights: Mapping[str, float]) -> list[list[float]]:
        """Adds the scores of each problem's samples, and gives their totals."""
        for problem, samples in enumerate(scores):
            for each in samples:
                self.add(problem, each)
        totals = []
        for problem, samples in enumerate(scores):
            totals.append([weighted_total(each | self.stand_ins(problem, each, weights), weights) for each in samples])
        return totals

    def fill(self, trial: Trial, weights: Mapping[str, float]) -> Trial:
        attempts = []
        for problem, samples in enumerate(trial.attempts):
            filled = []
            for attempt in samples:
                stand_ins = self.stand_ins(problem, attempt.layers, weights)
                if stand_ins:
                    total = weighted_total(attempt.layers | stand_ins, weights)
                    attempt = attempt.model_copy(update={"stand_ins": stand_ins, "total": total})
                filled.append(attempt)
            attempts.append(filled)
        return Trial(attempts=attempts, figures=trial.figures, reply=trial.reply, note=trial.note)


def filled_together(trials: Sequence[Trial], weights: Mapping[str, float]) -> list[Trial]:
    """Trials on the same problems, with their missing scores filled in alike."""
    seen = ScoresSeen()
    for trial in trials:
        seen.add_trial(trial)
    return [seen.fill(trial, weights) for trial in trials]
