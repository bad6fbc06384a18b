"""The usual comparison: what it judges, what it runs, and what it keeps."""

import shutil
from html import escape
from pathlib import Path

import pytest

from grpo_lab.core.files import append_record
from grpo_lab.evaluation import evaluate
from grpo_lab.evaluation.stored import read_rows, stored_evaluation
from grpo_lab.runs.extending import extend_run
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work
from tests.support.paths import ROOT
from tests.support.tiny import dataset_config, tiny_config, train_here, write_questions

pytestmark = pytest.mark.slow


@pytest.fixture
def passes(monkeypatch):
    """The label of each model that is asked for replies."""
    asked, actor = [], evaluate._Evaluator._actor

    def counting(self, task, model, greedy):
        asked.append(model.choice.label.split(":")[0])
        return actor(self, task, model, greedy)

    monkeypatch.setattr(evaluate._Evaluator, "_actor", counting)
    return asked


def test_a_recommended_start_is_judged_in_two_passes_until_the_run_goes_on(model, store, tmp_path, passes):
    settings = {"warm_start__steps": 2, "train__max_steps": 2, "train__eval_steps": 2, "train__beta": 0}
    settings |= {"default_checkpoint": "recommended", "eval__greedy": True, "eval__episodes": 6}
    run = train_here(store, dataset_config(model, write_questions(tmp_path / "sums.csv", 100), **settings))
    result = stored_evaluation(run)
    assert (result.judged, result.reference, result.judged_step) == ("recommended", "base", 0)
    assert "The recommended checkpoint is the one from before GRPO" in result.verdict()
    assert passes == ["Base", "Start of GRPO"] and result.prompt_use  # no reward, so GRPO left the weights alone
    assert stored_evaluation(run, "start") == result and stored_evaluation(run, "trained") is None

    with run.editing_status() as status:
        status.state = "queued"
    append_record(run.metrics_log(), {"step": 3})
    assert stored_evaluation(run) is None and stored_evaluation(run, "recommended") == result
    shutil.copytree(run.weights_at(2), run.checkpoint_folder("grpo") / "3")
    assert stored_evaluation(run, "recommended") is None


def test_an_episode_in_the_report_shows_what_each_turn_saw(model, store, cli, tmp_path):
    game = str(ROOT / "docs" / "examples" / "guess.py")
    run = train_here(
        store, tiny_config(model, env__name="python", env__path=game, train__max_steps=1, eval__episodes=4)
    )
    result = stored_evaluation(run)
    (attempt, *_), *_ = read_rows(run, result).trials["trained"].attempts
    assert len(attempt.observations) == len(attempt.replies) - 1 > 0 and "4 held-out episodes" in result.headline()
    page = Path(cli("report", run.id, tmp_path / "out", "--against", "heuristic").strip()).read_text()
    assert f'class="observation">{escape(attempt.observations[0])}<' in page


def test_supervised_tuning_alone_is_credited_and_more_steps_get_a_new_verdict(model, store, tmp_path, passes):
    settings = {"warm_start__steps": 2, "train__max_steps": 0, "eval__greedy": True, "eval__episodes": 6}
    run = train_here(store, dataset_config(model, write_questions(tmp_path / "sums.csv", 100), **settings))
    assert "the run had no GRPO steps." in stored_evaluation(run).headline() and passes == ["Base", "Start of GRPO"]
    work(Reporter(extend_run(run, steps=1)))
    result = stored_evaluation(store.get(run.id))
    assert (result.step, result.reference) == (1, "start") and "GRPO added nothing measurable" in result.headline()
    assert passes.count("Base") == 1
