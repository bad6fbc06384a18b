"""All weights, several updates a step, mixed tasks and scheduled weights."""

from itertools import chain
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import ConfigError
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.inference.handlers import handle
from grpo_lab.inference.messages import ChatRequest
from grpo_lab.models.loading import load_base
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.runs.choices import choose
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training import gradients
from grpo_lab.training.grpo import Grpo
from grpo_lab.training.worker import work
from tests.support.runs import resume_here
from tests.support.tiny import DEVICE, dataset_config, stopping_at, tiny_config, train_here, write_questions


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_all_weights_keep_updates_that_bf16_would_round_away_and_resume_exactly(rhythm_model, store):
    settings = {"precision": "bf16", "train__learning_rate": 1e-6, "warm_start__steps": 3, "eval__episodes": 4}
    config = tiny_config(rhythm_model, lora__all_weights=True, gradient_checkpointing="on", **settings)
    run, stopped = train_here(store, config), train_here(store, config, stopping_at("grpo", 2))
    resume_here(stopped)
    torch.testing.assert_close(weights(run.final_adapter), weights(stopped.final_adapter), atol=0, rtol=0)
    before, after = (weights(folder)["model.norm.weight"] for folder in (run.start_adapter, run.final_adapter))
    assert (
        after.dtype == torch.float32
        and (before != after).float().mean() > 0.9
        and torch.allclose(before, after, atol=1e-5)
    )
    assert run.metrics()[0]["kl"] == 0  # so the reference is the warm-started model
    assert not torch.allclose(before, weights(Path(rhythm_model))["model.norm.weight"], atol=1e-4)
    assert len({stored_evaluation(run).trial_files[name] for name in ("base", "start", "trained")}) == 3


def test_a_whole_trained_model_chats_and_is_another_runs_base(model, store, spaces_env):
    run = train_here(store, tiny_config(model, env__name="spaces", lora__all_weights=True, precision="bf16"))
    assert run.metrics()[0]["kl"] == 0 < run.metrics()[-1]["kl"] and not list(run.start_adapter.glob("*.safetensors"))
    replies = {}
    for name in ("base", "start", "trained"):
        handle(
            ChatRequest(choose(run, name), "Plan", Decoding(8, 0), 0),
            False,
            lambda reply, name=name: replies.update({name: reply}),
        )
    assert replies["base"] == replies["start"] != replies["trained"]
    assert store.create(tiny_config(model, adapter=run.id)).config.model == str(run.checkpoints()[4])


def test_several_updates_from_one_batch_end_on_stock_trls_weights(model, store, spaces_env, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)  # ours keep groups whole
    real, rows = Grpo.advantages, []
    monkeypatch.setattr(Grpo, "advantages", lambda *given: (drawn := real(*given), rows.extend(chain(*drawn[0])))[0])
    settings = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant_with_warmup",
        "beta": 0.1,
        "epsilon": 0.05,
    }
    ours = {f"train__{key}": value for key, value in settings.items()} | {
        "train__prompts_per_step": 6,
        "train__max_steps": 1,
    }
    run = train_here(
        store, tiny_config(model, env__name="spaces", lora__all_weights=True, train__prompts_per_update=2, **ours)
    )
    assert run.metrics()[0]["clip_ratio/region_mean"] > 0

    totals = [rollout["total"] for group in step_rollouts(run)["groups"] for rollout in group["rollouts"]]
    ids = {"prompt_ids": [row.prompt_ids for row in rows], "completion_ids": [row.completion_ids for row in rows]}
    arguments = {"use_cpu": DEVICE == "cpu", "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    stock = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(model),
        processing_class=AutoTokenizer.from_pretrained(model),
        reward_funcs=lambda **_: totals,
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 6}),
        rollout_func=lambda *_: ids | {"logprobs": None},
        args=GRPOConfig(
            tmp_path,
            num_generations=4,
            per_device_train_batch_size=8,
            steps_per_generation=3,
            max_steps=3,
            **arguments | settings,
        ),
    )
    stock.train()
    start, trained = AutoModelForCausalLM.from_pretrained(model).state_dict(), weights(run.final_adapter)
    for name, expected in stock.model.cpu().state_dict().items():
        assert (trained[name] - expected).norm() < 2e-3 * (expected - start[name]).norm()


def test_each_task_is_sampled_and_trained_at_its_own_temperature(model, store, tmp_path, monkeypatch):
    real, seen = gradients.completion_logprobs, []
    monkeypatch.setattr(
        gradients,
        "completion_logprobs",
        lambda *given: seen.extend(zip(given[2], given[3], strict=True)) or real(*given),
    )
    by_task = {"topic 1": {"temperature": 0.01, "max_completion_length": 3}}
    settings = {"env__task_column": "topic", "train__prompts_per_step": 30, "train__max_steps": 1, "train__beta": 0.0}
    run = train_here(
        store, dataset_config(model, write_questions(tmp_path / "sums.csv"), sampling__by_task=by_task, **settings)
    )
    assert {temperature for ids, temperature in seen if len(ids) == 8} == {1} and {
        len(ids) for ids, each in seen if each < 1
    } == {3}
    assert run.metrics()[0]["curves/Tokens by task/topic 1"] == 3 < run.metrics()[0]["curves/Tokens by task/topic 2"]
    with pytest.raises(ConfigError, match="temperature should be greater"):
        tiny_config(model, sampling__by_task={"a": {"temperature": 0}})


def test_rows_that_share_a_prompt_can_differ_in_temperature(model):
    policy, prompts, completions = load_base(model, DEVICE, "fp32"), [[0, 9, 8]] * 2, [[5, 6], [5, 7]]
    mixed = completion_logprobs(policy, prompts, completions, [0.5, 2.0])[0]
    for row, temperature in enumerate((0.5, 2.0)):
        torch.testing.assert_close(mixed[row], completion_logprobs(policy, prompts, completions, temperature)[0][row])


def test_a_group_layers_weight_follows_its_schedule_across_a_resume(model, store, tmp_path):
    (tmp_path / "own.py").write_text(
        "def size(completions, group_ids, **_): return [group_ids.count(each) for each in group_ids]\n"
        "def one(completions): return [1] * len(completions)"
    )
    layers = {f"{tmp_path / 'own.py'}:{name}": 0.5 for name in ("size", "one")}
    schedules = {"size": "cosine", "one": "linear to 0.1"}
    config = dataset_config(model, write_questions(tmp_path / "sums.csv"), layers, train__reward_schedules=schedules)
    run = train_here(store, config, stopping_at("grpo", 2))
    resume_here(run)
    assert [line["rewards/size/weighted"] for line in run.metrics()] == pytest.approx(
        [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]
    )
    assert [line["reward"] - line["rewards/size/weighted"] for line in run.metrics()] == pytest.approx(
        [0.5, 0.4, 0.3, 0.2]
    )


def test_cispo_leaves_fresh_samples_whole_and_a_stored_cap_below_one_is_pointed_out(model, store, spaces_env):
    settings = {"env__name": "spaces", "train__max_steps": 1, "train__beta": 0.0}
    dapo = train_here(store, tiny_config(model, **settings))
    cispo = train_here(store, tiny_config(model, train__loss_type="cispo", **settings))
    whole = dapo.metrics()[0]["grad_norm"]
    assert cispo.metrics()[0]["grad_norm"] == pytest.approx(whole, rel=1e-5)
    assert cispo.metrics()[0]["cispo_clip_ratio"] == 0 and not cispo.status().notes

    with pytest.raises(ConfigError, match="epsilon_high: cispo caps the ratio"):
        store.create(tiny_config(model, train__loss_type="cispo", train__epsilon_high=0.28, **settings))
    file = store.create(cispo.config).folder / "config.toml"
    file.write_text(file.read_text().replace("[train]", "[train]\nepsilon_high = 0.25"))
    capped = store.get(file.parent.name)
    work(Reporter(capped))
    assert capped.metrics()[0]["grad_norm"] == pytest.approx(whole / 4, rel=1e-5)
    assert "cispo caps the ratio at 0.25" in capped.status().notes[0]
