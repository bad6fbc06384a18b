"""Whole runs on tiny models: learning, the reference, stopping, resuming and failing."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from grpo_lab.core.files import read_records
from grpo_lab.envs.contract import Outcome
from grpo_lab.models.adapters import save_adapter, with_adapter
from grpo_lab.models.loading import load_base
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training import gradients, memory_plan
from grpo_lab_ui.web.run_views import status_view
from tests.support.runs import assert_same_run, resume_here, weights
from tests.support.stand_in_hub import Repo
from tests.support.tiny import SpacesEpisode, save_model, stopping_at, tiny_config, train_here, with_random_adapter

KILLED_IN_STEP_FIVE = """
import sys, psutil
from pathlib import Path
from grpo_lab.runs.run import Run
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work

class Doomed(Reporter):
    def report(self, phase, done=0, total=0):
        super().report(phase, done, total)
        if (phase, done) == ("grpo", 5):
            psutil.Process().kill()

work(Doomed(Run(Path(sys.argv[1]))))
"""


@pytest.fixture(scope="module")
def two_epochs(rhythm_model, finished_run):
    return tiny_config(
        rhythm_model,
        adapter=str(finished_run.start_adapter),
        env__train_episodes=4,
        env__states_per_episode=2,
        warm_start__steps=4,
        train__max_steps=6,
        train__save_steps=3,
        train__warmup_ratio=0.3,
        train__eval_steps=3,
        eval__episodes=4,
    )


@pytest.mark.slow
def test_a_kill_and_a_resume_change_nothing(two_epochs, store):
    straight, killed = train_here(store, two_epochs), store.create(two_epochs)
    assert straight.metrics()[-1]["kl"] > 0
    subprocess.run([sys.executable, "-c", KILLED_IN_STEP_FIVE, killed.folder], check=False)
    assert (killed.status().state, len(killed.metrics()), list(killed.checkpoints())) == (
        "interrupted",
        5,
        [3],
    )
    assert charts_of(killed)[0].curves[0].steps == [1, 2, 3, 4, 5]
    resume_here(killed)
    assert_same_run(straight, killed)
    assert charts_of(killed)[0].curves[0].steps == [1, 2, 3, 4, 5, 6]
    assert step_rollouts(killed)["step"] == 6

    seen = [
        (group["seed"], len(group["history"]))
        for step, _ in read_records(killed.rollouts_log)
        for group in step["groups"]
    ]
    assert len(set(seen[:8])) == 8 and set(seen[8:]) < set(seen[:8]) and seen[8:] != seen[:4]


@pytest.mark.parametrize("phase", ["warm_start", "grpo"])
def test_stop_saves_a_checkpoint_that_resume_continues_from(phase, two_epochs, store):
    stopped = train_here(store, two_epochs, stopping_at(phase, 2))
    assert (stopped.status().state, list(stopped.checkpoints(phase))) == ("stopped", [2])
    before = stopped.metrics(phase)
    resume_here(stopped)
    assert stopped.metrics(phase)[:2] == before  # with their times, so they were not done again
    assert_same_run(train_here(store, two_epochs), stopped)


def test_reward_rises_also_across_a_resume(model, store, spaces_env):
    config = tiny_config(
        model,
        env__name="spaces",
        train__max_steps=60,
        train__prompts_per_step=4,
        train__learning_rate=3e-3,
        train__beta=0.0,
        sampling__num_generations=8,
    )
    run = train_here(store, config, stopping_at("grpo", 30))
    resume_here(run)
    rewards = [record["reward"] for record in run.metrics()]
    assert fmean(rewards[:10]) + 0.1 < fmean(rewards[30:40]) < fmean(rewards[-10:])


def test_kl_is_measured_from_the_warm_start(finished_run):
    assert any(weight.any() for name, weight in weights(finished_run.start_adapter).items() if "lora_B" in name)
    first, *_, last = (record["kl"] for record in finished_run.metrics())
    assert first == 0 < last


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5}),
        ("mistral", {"attention_dropout": 0.5, "sliding_window": 16}),
    ],
)
def test_dropout_is_off_so_kl_starts_at_zero(model_type, settings, tmp_path, store, spaces_env):
    name = save_model(tmp_path / "base", model_type, **settings)
    start = with_random_adapter(load_base(name, "cpu", "fp32"))
    start.model.peft_config["default"].lora_dropout = 0.5
    save_adapter(start.model, tmp_path / "start")
    run = train_here(store, tiny_config(name, env__name="spaces", adapter=str(tmp_path / "start")))
    assert run.metrics()[0]["kl"] == 0 < run.metrics()[-1]["kl"]
    assert ("sliding window" in run.status().setup["path"]) == (model_type == "mistral")


def test_a_loss_of_zero_raises_no_alarm_and_reward_is_charted_first(model, store, spaces_env):
    run = train_here(store, tiny_config(model, env__name="spaces", train__loss_type="grpo", train__beta=0.0))
    assert all(abs(record["loss"]) < 1e-6 < record["grad_norm"] for record in run.metrics())
    assert run.status().state == "finished" and "note bad" not in status_view(run, run.status(), 0)
    assert charts_of(run)[0].key == "reward"


def test_plain_peft_loads_the_adapter_with_the_warm_start_in_it(finished_run, rhythm_model):
    named = json.loads((finished_run.final_adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == rhythm_model
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(named), finished_run.final_adapter)
    ours = with_adapter(load_base(rhythm_model, "cpu", "fp32"), finished_run.latest_checkpoint()[1])
    ids = torch.tensor([[0, 40, 50, 60]])
    torch.testing.assert_close(stock(ids).logits, ours.model(ids).logits, atol=1e-4, rtol=0)


def test_metrics_have_the_documented_keys(finished_run):
    records = finished_run.metrics()
    assert [record["step"] for record in records] == [1, 2, 3, 4]
    for record in records:
        layers = finished_run.config.rewards.items()
        assert record["reward"] == pytest.approx(
            sum(record[f"rewards/{name}/mean"] * weight for name, weight in layers)
        )
        assert record["step_time"] > 0


def test_micro_batches_and_checkpointing_leave_the_update_the_same(two_epochs, store, monkeypatch):
    config = two_epochs.model_copy(update={"train": two_epochs.train.model_copy(update={"max_steps": 1})})
    roomy = train_here(store, config)
    monkeypatch.setattr(memory_plan, "MEMORY_SHARE", 0)
    tight = train_here(store, config)
    assert [run.status().setup["batches"] for run in (roomy, tight)] == [
        "2 of 2 prompts at a time",
        "1 of 2 prompts at a time, gradient checkpointing",
    ]
    for stage in ("warm_start", "grpo"):
        for key in ("loss", "grad_norm"):
            assert tight.metrics(stage)[0][key] == pytest.approx(roomy.metrics(stage)[0][key], rel=1e-3)


def test_bf16_keeps_the_adapter_and_its_reference_exact(two_epochs, store):
    run = train_here(store, two_epochs.model_copy(update={"precision": "bf16"}))
    assert run.status().setup["precision"] == "bfloat16"
    assert {weight.dtype for weight in weights(run.final_adapter).values()} == {torch.float32}
    assert run.metrics()[0]["kl"] == 0


def test_a_step_with_an_infinite_gradient_is_skipped(model, store, spaces_env, monkeypatch):
    real = gradients.completion_logprobs

    def overflowing(*arguments):
        logprobs, entropies = real(*arguments)
        logprobs.register_hook(lambda gradient: gradient * torch.inf)
        return logprobs, entropies

    monkeypatch.setattr(gradients, "completion_logprobs", overflowing)
    run = train_here(store, tiny_config(model, env__name="spaces", train__max_steps=1, train__beta=0.0))
    assert run.metrics()[0]["grad_norm"] is None
    torch.testing.assert_close(weights(run.final_adapter), weights(run.start_adapter), atol=0, rtol=0)


def test_a_run_takes_its_model_and_adapter_from_the_hub_and_shows_the_download(rhythm_model, finished_run, hub, store):
    for repo_id, folder in (
        ("org/base", finished_run.folder / rhythm_model),
        ("org/lora", finished_run.final_adapter),
    ):
        hub.repos[repo_id] = Repo(False, {file.name: file.read_bytes() for file in folder.iterdir()})
    reports = []

    class Listening(Reporter):
        def report(self, phase, done=0, total=0):
            super().report(phase, done, total)
            reports.append((phase, done))

    run = train_here(store, tiny_config("org/base", adapter="org/lora", train__max_steps=1), Listening)
    assert run.status().state == "finished"
    torch.testing.assert_close(weights(run.start_adapter), weights(finished_run.final_adapter), atol=0, rtol=0)
    phases = [phase for phase, _ in reports]
    assert "downloading" not in phases[phases.index("loading") :]
    assert max(done for phase, done in reports if phase == "downloading") > 100_000


def test_a_missing_model_fails_with_a_cause_and_a_remedy(hub, store):
    status = train_here(store, tiny_config("org/misspelt")).status()
    assert status.state == "failed"
    assert "org/misspelt" in status.failure.cause and "spelling" in status.failure.remedy


def test_a_reward_that_is_not_a_number_fails_the_run_by_name(model, store, spaces_env, monkeypatch):
    monkeypatch.setattr(SpacesEpisode, "step", lambda *_: Outcome({"spaces": float("nan")}, None))
    assert "Layer spaces gave nan" in train_here(store, tiny_config(model, env__name="spaces")).status().failure.cause
