"""Replacing wasted groups, the time budget, validation, kept checkpoints, optimisers and trackers."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import count, pairwise
from statistics import fmean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo_lab.config.loading import load_config, to_toml
from grpo_lab.core.errors import ConfigError
from grpo_lab.core.files import read_records
from grpo_lab.envs.contract import FIRST_SEED, Outcome, Problem
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.runs import reporter
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training import budget, loop
from tests.support.runs import resume_here
from tests.support.tiny import Spaces, SpacesEpisode, stopping_at, tiny_config, train_here

pytestmark = pytest.mark.slow


def test_groups_with_no_signal_are_replaced_up_to_the_cap(model, store, spaces_env, monkeypatch):
    def step(episode, reply):
        return Outcome({"letters": len(reply.text) if episode.seed % 2 else 0}, reply.text)

    monkeypatch.setattr(SpacesEpisode, "step", step)
    settings = {"env__name": "spaces", "train__prompts_per_step": 6, "train__max_steps": 3}
    plain, capped, ample = (
        train_here(store, tiny_config(model, **settings, train__max_resamples=n)) for n in (0, 1, 40)
    )
    assert [each["groups/resampled"] for each in capped.metrics()] == [1, 1, 1]
    assert all(each["groups/wasted_ratio"] == 0 < each["frac_reward_zero_std"] for each in ample.metrics())
    groups = step_rollouts(ample)["groups"]
    assert len(groups) == 6 and all(group["seed"] % 2 for group in groups)
    assert ample.metrics()[0]["reward"] == plain.metrics()[0]["reward"]  # the curve is of the first draw


@pytest.fixture
def clock(monkeypatch, spaces_env):
    """Time passes only when a reply is scored or demonstrated: a tenth of a second each."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        perf_counter = monotonic

    def slowly(method):
        def slow(*arguments):
            fake.now += 0.1
            return method(*arguments)

        return slow

    fake = Clock()
    for module in (budget, loop, reporter):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(SpacesEpisode, "step", slowly(SpacesEpisode.step))
    monkeypatch.setattr(Spaces, "demonstration", slowly(lambda *_: "work"))
    return fake


def test_a_time_budget_holds_the_warm_start_the_schedule_and_the_evaluation(model, store, clock):
    config = tiny_config(
        model,
        env__name="spaces",
        train__max_steps=None,
        train__max_minutes=1,
        warm_start__steps=500,
        eval__episodes=900,
    )
    run = train_here(store, config, stopping_at("grpo", 5))
    resume_here(run)
    assert 50 < clock.now <= 60
    assert 10 < run.steps_done("warm_start") < 40 and 10 < stored_evaluation(run).settings.episodes < 40
    rates = [record["learning_rate"] for record in run.metrics()]
    assert rates[0] == 1e-2 and rates[-1] < 2e-3 and all(a > b for a, b in pairwise(rates[5:]))


def test_a_budget_and_a_length_end_the_run_at_whichever_comes_first(model, store, clock):
    assert train_here(store, tiny_config(model, env__name="spaces", train__max_minutes=60)).steps_done() == 4
    assert load_config("quickstart", ["train.max_minutes=5"]).train.max_steps is None


def test_the_best_checkpoint_is_chosen_on_validation_and_outlives_pruning(model, store, spaces_env, monkeypatch):
    checks = count()

    def step(episode, reply):
        on_validation = FIRST_SEED["validation"] <= episode.seed < FIRST_SEED["test"]
        peaks_at_step_4 = -abs(next(checks) // 5 - 2) if on_validation else 0
        return Outcome({"spaces": peaks_at_step_4, "letters": len(reply.text) / 50}, reply.text)

    monkeypatch.setattr(SpacesEpisode, "step", step)
    monkeypatch.setattr(Spaces, "problem", lambda _, split, index: Problem(FIRST_SEED[split] + index))
    settings = {"train__max_steps": 11, "train__eval_steps": 2, "train__save_total_limit": 2, "eval__episodes": 5}
    run = train_here(store, tiny_config(model, env__name="spaces", **settings))
    assert (run.best_step(), list(run.checkpoints())) == (4, [4, 10, 11])
    training, validation = charts_of(run)[0].curves
    assert validation.steps == [0, 2, 4, 6, 8, 10, 11] and len(training.steps) == 11
    evaluation = stored_evaluation(run)
    assert evaluation.policies["best"].layers["spaces"] == 0 and "Best is step 4" in evaluation.method()
    assert next(record for record, _ in read_records(run.validation_log))["rewards/spaces/mean"] == -2


def test_muon_learns_and_resumes_exactly(model, store):
    settings = {"warm_start__optim": "muon", "train__optim": "muon", "warm_start__learning_rate": 1e-2}
    config = tiny_config(model, warm_start__steps=30, **settings)
    straight, stopped = train_here(store, config), train_here(store, config, stopping_at("grpo", 2))
    resume_here(stopped)
    losses = [record["loss"] for record in straight.metrics("warm_start")]
    assert fmean(losses[-5:]) < 0.8 * fmean(losses[:5])
    state = torch.load(straight.latest_checkpoint()[1] / "optimizer.pt")["state"]
    assert list(state[0]) == ["momentum_buffer"]
    first, second = ((run.final_adapter / "adapter_model.safetensors").read_bytes() for run in (straight, stopped))
    assert first == second


def test_all_three_trackers_get_the_curves(model, store, tmp_path):
    config = tiny_config(model, train__report_to="TensorBoard, wandb, trackio", train__eval_steps=2, eval__episodes=2)
    (tmp_path / "run.toml").write_text(to_toml(config))
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TRACKIO_DIR": str(tmp_path / "trackio")}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CACHE", "CONFIG", "DATA")}
    subprocess.run(
        [sys.executable, "-m", "grpo_lab_ui.cli.main", "train", tmp_path / "run.toml"],
        env=os.environ | offline,
        check=True,
    )
    (run,) = store.runs()
    rewards = pytest.approx([record["reward"] for record in run.metrics()])

    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/reward")] == rewards
    assert [event.step for event in board.Scalars("eval/reward")] == [0, 2, 4]
    (history,) = run.folder.glob(f"wandb/offline-*/run-{run.id}.wandb")
    assert b"train/rewards/env_reward/mean" in history.read_bytes()
    with closing(sqlite3.connect(tmp_path / "trackio" / "grpo-lab.db")) as database:
        rows = [json.loads(row) for (row,) in database.execute("select metrics from metrics order by id")]
    assert [row["train/reward"] for row in rows if "train/reward" in row] == rewards


def test_a_tracker_that_is_unknown_or_missing_is_refused(model, store, monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean wandb"):
        tiny_config(model, train__report_to=["wnb"])
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(ConfigError, match="pip install trackio"):
        store.create(tiny_config(model, train__report_to="trackio"))
