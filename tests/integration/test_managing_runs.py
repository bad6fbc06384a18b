"""Sweeps, names, deleting, overlays and the rollouts log."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import to_toml
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import append_record, read_records
from grpo_lab.diagnosis.findings import findings_of
from grpo_lab.runs import log_tail, rollout_log
from grpo_lab.runs.curves import charts_of, overlaid_charts
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.runs.sweeps import differing_settings, sweep, with_sweeps_in_order
from tests.support.tiny import dataset_config, tiny_config, write_questions


@pytest.mark.slow
def test_a_sweep_runs_in_order_past_a_failure(model, store, cli, hub, tmp_path):
    (tmp_path / "run.toml").write_text(to_toml(tiny_config(model, train__max_steps=1)))
    assert "spelling" in cli("train", tmp_path / "run.toml", "--sweep", f"model=org/missing, {model}", code=1)
    assert {run.config.model: run.status().state for run in store.runs()} == {
        "org/missing": "failed",
        model: "finished",
    }


def test_a_sweep_is_every_combination_and_one_bad_value_queues_nothing(model, store):
    configs = sweep(tiny_config(model), ["train.beta=0,0.1,0", "seed=1, 2"])
    runs = store.create_all(configs)
    assert store.queue() == runs and runs[1].status().name == "train.beta=0 seed=2"
    assert with_sweeps_in_order(store.runs()) == runs
    assert differing_settings([run.config for run in runs]) == {"seed": [1, 2, 1, 2], "train.beta": [0, 0, 0.1, 0.1]}
    for lists, message in (
        (["train.beta=0,-1"], "train.beta"),
        ([f"model={model},/nowhere"], "no folder"),
        (["seed"], "with its values"),
        ([f"seed={','.join(map(str, range(101)))}"], "at most 100"),
    ):
        with pytest.raises(InputError, match=message):
            store.create_all(sweep(tiny_config(model), lists))
    assert len(store.runs()) == 4


def test_copies_of_one_file_are_no_difference_and_an_edit_is(model, store, tmp_path):
    runs = [store.create(dataset_config(model, write_questions(tmp_path / "sums.csv", n))) for n in (40, 40, 50)]
    assert not differing_settings([run.config for run in runs[:2]])
    assert list(differing_settings([run.config for run in runs])) == ["env.path"]


def test_rename_and_delete(run, store, cli):
    cli("rename", run.id, " Ω  <b>try</b> ")
    assert run.label() == f"Ω <b>try</b> · {run.id}" and "<b>try</b>" in cli("runs")
    assert "at most 100" in cli("rename", run.id, "x" * 101, code=2)
    heir = store.create(run.config.model_copy(update={"adapter": str(run.final_adapter)}))
    assert "Stop it first" in cli("delete", heir.id, code=2)
    assert heir.id in cli("delete", run.id, code=2)
    heir.stop()
    cli("delete", run.id)
    assert list(store.folder.iterdir()) == [heir.folder]


def test_an_overlay_has_a_curve_for_each_run_that_has_the_measure(run, model, store):
    other = store.create(tiny_config(model))
    append_record(other.metrics_log(), {"step": 1, "reward": 7})
    charts = {chart.key: chart.curves for chart in overlaid_charts({"a": run, "b": other})}
    assert [(curve.name, len(curve.raw)) for curve in charts["reward"]] == [("a", 4), ("b", 1)]
    assert [curve.name for curve in charts["kl"]] == ["a"] and "validation" not in charts


def test_rollouts_filter_by_step_layer_score_and_text(run, cli):
    def rollouts(*arguments):
        return [json.loads(line) for line in cli("rollouts", run.id, *arguments).splitlines()]

    everything = rollouts()
    assert len(everything) == 4 * 2 * 4
    assert rollouts("--step", 3) == [each for each in everything if each["step"] == 3]
    good = [each for each in everything if 0 <= each["layers"]["env_reward"] <= 9]
    assert rollouts("--score", "env_reward", "--min", 0, "--max", 9) == good and 0 < len(good) < 32
    text = everything[0]["replies"][0]["text"]
    assert everything[0] in rollouts("--text", text.upper()) != everything
    assert "no step 5" in cli("rollouts", run.id, "--step", 5, code=2)
    assert "Did you mean env_reward" in cli("rollouts", run.id, "--score", "envreward", code=2)


def test_a_refresh_reads_only_new_lines_and_one_steps_rollouts(run, monkeypatch):
    line = run.metrics()[-1]
    with run.metrics_log().open("a") as log:
        log.writelines(json.dumps(line | {"step": step}) + "\n" for step in range(5, 5000))
    charts_of(run)
    read = []

    def counting(log, *rest):
        for record, end in read_records(log, *rest):
            read.append(log.name)
            yield record, end

    for module in (log_tail, rollout_log):
        monkeypatch.setattr(module, "read_records", counting)
    append_record(run.metrics_log(), line | {"step": 5000})
    findings_of(run)
    assert charts_of(run)[0].curves[0].steps[-1] == 5000 and step_rollouts(run, 2)["step"] == 2
    assert read == ["metrics.jsonl", "rollouts.jsonl"]


@given(st.lists(st.lists(st.none() | st.floats(-1e3, 1e3), max_size=9), min_size=1, max_size=5), st.data())
def test_any_mean_of_a_growing_log_is_numpys(tmp_path_factory, batches, data):
    log, values = Path(tmp_path_factory.mktemp("log") / "log.jsonl"), []
    for batch in batches:
        for value in batch:
            append_record(log, {"step": len(values)} | ({} if value is None else {"value": value}))
            values.append(value)
        start, end = sorted(data.draw(st.integers(0, len(values))) for _ in range(2))
        given_values = [value for value in values[start:end] if value is not None]
        expected = np.mean(given_values) if given_values else np.nan
        assert read_columns(log).means("value", start, end) == pytest.approx(expected, nan_ok=True, abs=1e-9)
        np.testing.assert_array_equal(read_columns(log).values("value"), np.array(values, dtype=float))
