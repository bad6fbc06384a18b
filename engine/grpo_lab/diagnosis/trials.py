"""What came of trying remedies, and putting that into the findings. A setting is offered only if it helped."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from grpo_lab.diagnosis.findings import Finding

Symptom = Literal["no_signal", "truncation", "unparsed"]
SYMPTOMS: tuple[Symptom, ...] = ("no_signal", "truncation", "unparsed")  # which are their findings' keys
NOTHING_HELPED = "Nothing that was tried helped measurably, so no setting is offered."
ADVICE: dict[Symptom, str] = {
    "no_signal": "Read some replies in the bench. If they all fail, give the task right replies to warm-start on, a "
    "layer that gives part credit, easier problems or a larger model. If they all succeed, the problems are too easy.",
    "truncation": "Ask for shorter replies in the prompt, or end them with sampling.stop_strings.",
    "unparsed": "Show an example in the prompt, or add demonstrations and a warm start.",
}


class Shares(BaseModel):
    """Means over the problems of a trial."""

    reward: float
    signal: float  # groups whose rewards differ
    cut_off: float
    parsed: float
    chance: float | None = None  # that a group holds the right reply, by the model's own probabilities


class Trial(BaseModel):
    remedy: str  # as tried, like "a warm start of 40 steps"
    offer: str  # the same as a sentence, for when it has helped
    changes: dict[str, Any]
    tried_for: list[Symptom]
    helped: list[Symptom] = []
    problems: int = 0
    before: Shares | None = None
    after: Shares | None = None
    why_not_tried: str = ""
    was_cut_short: bool = False  # by the time limit

    def measured(self, symptom: Symptom) -> str:
        assert self.before and self.after
        before, after = self.before, self.after
        parts = []
        if symptom == "truncation":
            parts.append(f"replies cut off {before.cut_off:.0%} → {after.cut_off:.0%}")
        if symptom == "unparsed":
            parts.append(f"replies parsed {before.parsed:.0%} → {after.parsed:.0%}")
        else:
            parts.append(f"groups with signal {before.signal:.0%} → {after.signal:.0%}")
        if symptom == "no_signal" and before.chance is not None and after.chance is not None:
            parts.append(f"a group's chance of the right reply {before.chance:.0%} → {after.chance:.0%}")
        if symptom in self.helped or abs(after.reward - before.reward) >= 0.01:
            parts.append(f"mean reward {before.reward:z.2f} → {after.reward:z.2f}")
        return ", ".join(parts)


def with_trials(finding: Finding, trials: Sequence[Trial]) -> Finding:
    symptom = next((each for each in SYMPTOMS if each == finding.key), None)
    if symptom is None or finding.changes:
        return finding
    own = [trial for trial in trials if symptom in trial.tried_for]
    for trial in own:
        if symptom in trial.helped:
            remedy = (
                f"{trial.offer} Tried on {trial.problems} problems, {trial.remedy} gave: {trial.measured(symptom)}."
            )
            return finding.model_copy(update={"remedy": remedy, "changes": trial.changes})
    return finding.model_copy(update={"remedy": " ".join([*_failures(own, symptom), ADVICE[symptom]])})


def _failures(trials: Sequence[Trial], symptom: Symptom) -> list[str]:
    sentences = []
    tried = [trial for trial in trials if not trial.why_not_tried]
    if tried:
        results = "; ".join(f"{trial.remedy} ({trial.measured(symptom)})" for trial in tried)
        sentences += [NOTHING_HELPED, f"Tried on {tried[0].problems} problems: {results}."]
    if any(trial.was_cut_short for trial in tried):
        sentences.append("Time cut the warm start short, so a longer one may still help.")
    by_reason: dict[str, list[str]] = {}
    for trial in trials:
        if trial.why_not_tried:
            by_reason.setdefault(trial.why_not_tried, []).append(trial.remedy)
    for reason, remedies in by_reason.items():
        sentences.append(f"Not tried, as {reason}: {'; '.join(remedies)}.")
    return sentences
