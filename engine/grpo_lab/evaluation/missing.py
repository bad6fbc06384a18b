"""What a missing score counts as, so that a reply gains nothing by going unscored.

It takes the worst score that its layer gave to anyone, and never one that beats 0. A mean would not do: a policy
could then pass on the problems that it gets wrong. A layer that scored no reply to a problem does not apply there.
"""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from grpo_lab.core.messages import Scores
from grpo_lab.envs.contract import weighted_total
from grpo_lab.evaluation.trials import Trial


class ScoresSeen(BaseModel):
    """Of every policy that has met one list of problems."""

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
        return Trial(attempts=attempts, figures=trial.figures, reply=trial.reply)


def filled_together(trials: Sequence[Trial], weights: Mapping[str, float]) -> list[Trial]:
    """Trials on the same problems, with their missing scores filled in alike."""
    seen = ScoresSeen()
    for trial in trials:
        seen.add_trial(trial)
    return [seen.fill(trial, weights) for trial in trials]
