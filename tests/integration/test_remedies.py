"""Preflight tries each remedy, and offers only those that helped."""

import pytest

from grpo_lab.diagnosis import findings, remedies
from grpo_lab.diagnosis.check import check
from grpo_lab_ui.wording import preflight_facts, preflight_layers
from tests.integration.test_preflight import check_here
from tests.support.tiny import dataset_config, save_model

REWARDS = """
def flat(completions, **_):
    return [0] * len(completions)

def size(completions, **_):
    return [len(str(each)) for each in completions]

def first(completions, **_):
    return [ord((each + " ")[0]) for each in completions]

def rare(completions, prompts, **_):
    return [len(str(each)) * ("7" in str(prompt)) for each, prompt in zip(completions, prompts)]
"""


@pytest.fixture(scope="module")
def terse_model(tmp_path_factory):
    """An eighth of its tokens end a reply."""
    return save_model(tmp_path_factory.mktemp("models") / "terse", stop_often=True)


@pytest.fixture
def checked(store, tmp_path, monkeypatch):
    """Preflight on a spreadsheet with two labels, free of the clock."""
    monkeypatch.setattr(findings, "SUGGESTED_WARM_START", 40)
    monkeypatch.setattr(remedies, "PROBLEMS", [(float("inf"), 32)])
    monkeypatch.setattr(remedies, "SHORTEST_SECONDS", remedies.LONGEST_SECONDS)
    rows = [f"{word} {number},{word[0]}\n" for number in range(100, 150) for word in ("work", "sleep")]
    (tmp_path / "labels.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "own.py").write_text(REWARDS)

    def run_check(model, reward=None, **changes):
        layers = {f"{tmp_path / 'own.py'}:{reward}": 1.0} if reward else None
        config = dataset_config(model, tmp_path / "labels.csv", layers, **changes)
        return check_here(store, config, tries_remedies=True)

    return run_check


def offered(report):
    return {finding.key: finding.changes for finding in report.findings}


def test_unseen_labels_get_a_warm_start_and_nothing_costly(model, checked):
    report = checked(model, warm_start__learning_rate=1e-2)
    assert offered(report) == {"truncation": {"warm_start.steps": 40}, "no_signal": {"warm_start.steps": 40}}
    (trial,) = report.trials
    assert trial.before.reward == 0 < trial.after.reward and trial.before.chance < 0.01 < trial.after.chance
    assert f"mean reward 0.00 → {trial.after.reward:.2f}" in report.findings[1].remedy


def test_nothing_is_offered_where_nothing_helps(model, checked):
    report = checked(model, "flat")
    assert offered(report) == {"truncation": {}, "no_signal": {}}
    remedy = report.findings[1].remedy
    assert "Nothing that was tried helped" in remedy and "16 samples a prompt (groups with signal 0% → 0%)" in remedy
    assert "as the task's right replies earn 0.00, and the model's own 0.00: a warm start" in remedy
    assert "part credit" in remedy


@pytest.mark.parametrize(
    ("reward", "settings", "expected"),
    [
        ("size", {"sampling__max_completion_length": 2}, {"truncation": {"sampling.max_completion_length": 8}}),
        ("first", {"sampling__temperature": 0.01}, {"no_signal": {"sampling.temperature": 1.0}}),
        ("rare", {"train__prompts_per_step": 8, "env__test_fraction": 0.0}, {"no_signal": {"train.max_resamples": 32}}),
    ],
)
def test_the_setting_that_helps_is_offered(terse_model, checked, reward, settings, expected):
    report = checked(
        terse_model, reward, env__answer_column="none", **{"sampling__max_completion_length": 32} | settings
    )
    assert offered(report) == expected, report.findings


def test_a_remedy_that_would_take_too_long_is_not_tried_or_offered(model, checked, monkeypatch):
    monkeypatch.setattr(remedies, "LONGEST_SECONDS", 0)
    report = checked(model)
    assert offered(report) == {"truncation": {}, "no_signal": {}}
    assert report.findings[1].remedy.startswith("Not tried, as it would have taken too long: a warm start; a limit")


def test_a_supervised_run_is_judged_on_its_demonstrations(model, checked):
    report = checked(model, warm_start__steps=300, warm_start__eval_steps=50, train__max_steps=0, eval__episodes=4)
    assert not report.findings and "supervised tuning alone" in report.verdict()
    assert (report.warm_start_steps, report.steps) == (300, 0) and report.grad_norm > 0
    assert report.projected_seconds > 300 * report.step_seconds
    assert preflight_layers(report)[1] == ["exact_match", "1", "1.000"]
    assert "Groups with no signal" not in dict(preflight_facts(report))


@pytest.mark.parametrize("max_steps", [0, 4])
def test_a_warm_start_on_the_best_samples_needs_some(model, terse_model, checked, max_steps):
    settings = {"warm_start__steps": 500, "warm_start__source": "best_samples", "train__max_steps": max_steps}
    report = checked(terse_model, "size", **settings)
    assert not report.findings and 0 < report.warm_start_steps < 50  # three passes over fewer than 100 problems

    report = checked(model, warm_start__learning_rate=1e-2, **settings)
    assert report.findings[1].title == "The warm start finds no sample to imitate" and not report.warm_start_steps
    assert report.findings[1].changes == {"warm_start.steps": 40, "warm_start.source": "demonstrations"}


@pytest.mark.slow
def test_a_run_of_two_processes_tries_its_warm_start_in_one(model, store, checked, tmp_path):
    settings = {"backend__processes": 2, "device": "cpu", "warm_start__learning_rate": 1e-2}
    *_, report = check(store, dataset_config(model, tmp_path / "labels.csv", **settings))
    assert offered(report)["no_signal"] == {"warm_start.steps": 200}
