import json
import subprocess
import sys

import pytest

from grpo_lab.config.loading import to_toml
from grpo_lab.evaluation import evaluate
from tests.support.runs import wait_until
from tests.support.tiny import tiny_config


@pytest.mark.slow
def test_train_stop_from_another_process_and_resume(cli, model, store, tmp_path):
    (tmp_path / "run.toml").write_text(to_toml(tiny_config(model, eval__episodes=4)))
    (tmp_path / "engine.py").write_text("raise SystemExit('the user has an engine.py of their own')")
    command = [sys.executable, "-P", "-m", "grpo_lab_ui.cli.main", "train", "run.toml", "--set", "train.max_steps=60"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as training:
        run = store.get(training.stdout.readline().strip())
        wait_until(run.metrics)
        assert "is stopped" in cli("stop", run.id)
        assert f"grpo-lab resume {run.id}" in training.communicate()[1] and training.returncode == 0
    assert "on 4 held-out problems" in cli("resume", run.id)
    assert [record["step"] for record in run.metrics()] == list(range(1, 61))
    assert [(each["id"], each["state"]) for each in json.loads(cli("runs", "--json"))] == [(run.id, "finished")]
    assert "it is finished" in cli("resume", run.id, code=2)


def test_a_failed_run_exits_1(cli, hub):
    assert "spelling" in cli("train", "quickstart", "--set", "model=org/missing", code=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "quikstart"], "Did you mean quickstart?"),
        (["train", "quickstart", "--set", "lora.rank=0"], "lora.rank: should be greater"),
        (["train", "quickstart", "--set", "lora.rank"], "key=value"),
        (["stop", "nothing"], "no run 'nothing'"),
        (["score", "quickstart", "missing.jsonl"], "missing.jsonl"),
        (["baselines", "quickstart", "--set", "eval.episodes=0"], "eval.episodes"),
    ],
)
def test_bad_input_exits_2_and_starts_nothing(arguments, message, cli, store):
    assert message in cli(*arguments, code=2)
    assert not store.runs()


def test_score(cli, tmp_path):
    rows = [{"seed": 3, "history": ["work", "555 sleep"], "completion": text} for text in ("555 friends", "no idea")]
    (tmp_path / "in.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    good, bad = map(json.loads, cli("score", "quickstart", tmp_path / "in.jsonl").splitlines())
    assert good["layers"]["belief_accuracy"] == 0
    assert good["total"] == pytest.approx(0.1 + 1.5 * good["layers"]["env_reward"])
    assert (bad["layers"]["format_valid"], bad["layers"]["env_reward"]) == (0, -1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", '"completion"'),
        ('{"completion": "a"}', "seed"),
        ('{"completion": "a", "seed": 1, "history": [1]}', "history"),
        (json.dumps({"completion": "a", "seed": 1, "history": ["work"] * 28}), "already over"),
        (json.dumps({"completion": "a", "seed": 1, "history": ["work"] * 29}), "ends after 28"),
    ],
)
def test_score_names_the_bad_line(line, message, cli, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"completion": "a", "seed": 1}\n' + line)
    error = cli("score", "quickstart", tmp_path / "in.jsonl", code=2)
    assert "line 2" in error and message in error


def test_eval_is_reused_and_pairs_with_baselines(cli, run, monkeypatch):
    monkeypatch.delattr(evaluate, "evaluate")
    result = json.loads(cli("eval", run.id, "--json"))
    scripted = json.loads(cli("baselines", run.folder / "config.toml", "--json"))["policies"]
    assert {"random", "constant", "heuristic", "oracle", "exploit/one_action"} < scripted.keys()
    assert list(result["policies"]) == ["base", "start", "trained", *scripted]
    assert all(result["policies"][name] == score for name, score in scripted.items())
    for name, gain in result["trained_vs"].items():
        assert gain["mean"] == pytest.approx(result["policies"]["trained"]["mean"] - result["policies"][name]["mean"])
        assert gain["low"] <= gain["mean"] <= gain["high"]
    base, start = (result["policies"][name]["mean"] for name in ("base", "start"))
    assert result["start_vs_base"]["mean"] == pytest.approx(start - base) and start != base


def test_eval_with_other_settings_is_kept_apart(cli, run):
    other = json.loads(cli("eval", run.id, "--json", "--set", "eval.mode=episodes", "--set", "eval.episodes=2"))
    assert other["policies"]["oracle"]["layers"]["format_valid"] == 28
    assert json.loads(cli("eval", run.id, "--json"))["settings"]["episodes"] == 20
    assert "can change only" in cli("eval", run.id, "--set", "model=other", code=2)
