"""Evaluations in a run's folder. A policy's trial is a file of its own, which later comparisons reuse."""

from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from grpo_lab.evaluation.comparison import Comparison
from grpo_lab.evaluation.headline import History
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.trials import Case, Trial
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import ACTIVE

CASES = TypeAdapter(list[Case])


class Rows(NamedTuple):
    cases: list[Case]
    trials: dict[str, Trial]


def rows_folder(run: Run) -> Path:
    return run.folder / "evaluations" / "rows"


def stored_evaluation(run: Run, checkpoint: str = "") -> Evaluation | None:
    """The usual one, with the run's own settings. With no `checkpoint` it is the verdict on the run as it is now."""
    usual = read_evaluation(Comparison(run, run.config).result_file)
    if not checkpoint:
        return None if usual and has_trained_since(run, usual) else usual
    own = Comparison(run, run.config, checkpoint)
    if own.is_standard:
        return usual
    evaluation = read_evaluation(own.result_file)
    if evaluation is None and usual and usual.judged_step == own.grpo_steps.get(checkpoint):  # under another name
        return usual
    return evaluation


def has_trained_since(run: Run, evaluation: Evaluation) -> bool:
    if run.saved_step() != evaluation.step:
        return True
    return run.status().state in ACTIVE and run.steps_done() > evaluation.step


def history_of(run: Run, grpo_steps: dict[str, int]) -> History:
    supervised_steps = run.steps_done("warm_start")
    return History(from_adapter=bool(run.config.adapter), supervised_steps=supervised_steps, grpo_steps=grpo_steps)


def reusable_evaluation(comparison: Comparison) -> Evaluation | None:
    """Every request to evaluate starts here, so it also refuses one whose models or data have changed."""
    comparison.check_sources_unchanged()
    if not all(model.run for model in comparison.models.values()):
        return None
    evaluation = read_evaluation(comparison.result_file)
    return evaluation if evaluation and evaluation.cases_file else None


def stored_evaluations(run: Run) -> dict[str, Evaluation]:
    """Newest first, by file name."""
    files = sorted((run.folder / "evaluations").glob("[0-9]*.json"), key=lambda file: -file.stat().st_mtime)
    found = {file.name: read_evaluation(file) for file in files}
    return {name: evaluation for name, evaluation in found.items() if evaluation}


def read_evaluation(file: Path) -> Evaluation | None:
    if not file.exists():
        return None
    evaluation = Evaluation.model_validate_json(file.read_bytes())
    if evaluation.history is None:  # an earlier release wrote it
        steps = {"start": 0, "trained": evaluation.step, "best": evaluation.best_step or 0}
        compared = {name: step for name, step in steps.items() if name in evaluation.policies}
        evaluation.history = history_of(Run(file.parents[1]), compared)
    return evaluation


def read_trial(run: Run, name: str) -> Trial | None:
    file = rows_folder(run) / name
    return Trial.model_validate_json(file.read_bytes()) if file.exists() else None


def read_rows(run: Run, evaluation: Evaluation, policies: list[str] | None = None) -> Rows | None:
    """None for a result that was stored without its rows."""
    if not evaluation.cases_file:
        return None
    trials = {name: read_trial(run, evaluation.trial_files[name]) for name in policies or evaluation.trial_files}
    cases = CASES.validate_json((rows_folder(run) / evaluation.cases_file).read_bytes())
    return Rows(cases, {name: trial for name, trial in trials.items() if trial})
