"""From the policies' trials to the figures of an evaluation's result."""

from functools import partial
from typing import NamedTuple

from grpo_lab.evaluation.answer_scores import LabelScores
from grpo_lab.evaluation.fields import FieldResult, field_result
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.labels import Labels
from grpo_lab.evaluation.measure import Measure, measure_of
from grpo_lab.evaluation.trials import PolicyScore, Trial

MANY_CUT_OFF = 0.1


class AnswerScores(NamedTuple):
    labels: LabelScores | None
    fields: FieldResult | None


def answer_scores_of(held_out: HeldOut, trial: Trial, labels: Labels | None) -> AnswerScores:
    compares_json = "json_match" in held_out.task.scorer.built_in
    is_one_turn = all(len(attempt.replies) == 1 for samples in trial.attempts for attempt in samples)
    if not ((labels or compares_json) and is_one_turn and held_out.env.repeatable):
        return AnswerScores(None, None)
    samples = held_out.samples_of(trial)
    fields = field_result(samples) if compares_json else None
    return AnswerScores(labels.scores(samples, trial) if labels and not fields else None, fields)


def policy_score(trial: Trial, success: str | None, answers: AnswerScores) -> PolicyScore:
    score = trial.score
    score.pass_at = trial.pass_at(success) if success else {}
    score.macro_f1 = answers.labels.macro_f1 if answers.labels else None
    score.slot_f1 = answers.fields.scores.slots.f1 if answers.fields else None
    return score


def fairness_notes(trials: dict[str, Trial]) -> list[str]:
    """What a reader needs in order to know whether a model had a fair chance."""
    notes = [f"“{name}” {trial.note}." for name, trial in trials.items() if trial.note]
    shares = {name: trial.cut_off_share for name, trial in trials.items()}
    cut_off = [f"{share:.0%} for {name}" for name, share in shares.items() if share >= MANY_CUT_OFF]
    if cut_off:
        notes.append(f"Cut off at the length limit: {', '.join(cut_off)}.")
    return notes


def main_measure(
    held_out: HeldOut, trials: dict[str, Trial], answers: dict[str, AnswerScores], judged: str, success: str | None
) -> Measure:
    """The most telling one that the task has."""
    unit = "episodes" if held_out.whole_episodes else "problems"
    if held_out.task.config.env.name == "dataset":
        unit = "rows"
    measured = partial(measure_of, judged=judged, unit=unit, paired=held_out.env.repeatable)
    if success is None or any(len(trial.successes(success)) < 2 for trial in trials.values()):
        return measured("reward", {name: trial.totals for name, trial in trials.items()})
    is_guessed = not held_out.settings.success_layer
    values = {name: each.fields.slot_f1 for name, each in answers.items() if each.fields}
    if success == "json_match" and is_guessed and len(values) == len(trials):
        return measured("slot_f1", values)
    if success == "token_f1" and is_guessed:  # free text is seldom right word for word
        for name, trial in trials.items():
            values[name] = [score for score in trial.layers[success] if score is not None]
        return measured("token_f1", values)
    for name, trial in trials.items():
        values[name] = [count / held_out.settings.samples for count in trial.successes(success)]
    return measured("success", values)
