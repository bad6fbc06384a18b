"""The loop's parts: rates, the optimiser's groups, the adapter's targets, and what a checkpoint promises."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, get_scheduler

from grpo_lab.config.sections import Lora, Train
from grpo_lab.core.errors import InputError
from grpo_lab.models.adapters import with_new_adapter
from grpo_lab.models.loading import load_base
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training import checkpoint
from grpo_lab.training.advantages import ESTIMATORS
from grpo_lab.training.losses import LOSSES, TrainingRow, grpo_loss, make_batch
from grpo_lab.training.optimizer import make_optimizer
from grpo_lab.training.schedule import Schedule
from tests.support.runs import assert_same_run, resume_here, weights
from tests.support.tiny import DEVICE, nudge, save_model, stopping_at, tiny_config, train_here


def choices(setting):
    return get_args(Train.model_fields[setting].annotation)


def test_the_settings_offer_every_loss_and_estimator():
    assert (set(choices("loss_type")), set(choices("scale_rewards"))) == (set(LOSSES), set(ESTIMATORS))


@pytest.mark.parametrize("name", choices("lr_scheduler_type"))
@pytest.mark.parametrize(("warmup_ratio", "warmup_steps"), [(0.0, 0), (0.25, 4)])
def test_rates_are_those_of_transformers(name, warmup_ratio, warmup_steps):
    train = Train(learning_rate=0.1, lr_scheduler_type=name, warmup_ratio=warmup_ratio)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = get_scheduler(name, optimizer, warmup_steps, 13)
    for done in range(13):
        assert Schedule(13).rate_after(done, train) == scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3", "olmo2"])
def test_the_optimisers_groups_are_trainers_so_its_checkpoints_fit(model_type, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, model_type))
    ours = make_optimizer(model, Train(weight_decay=0.1))
    stock = Trainer(model, TrainingArguments(tmp_path, weight_decay=0.1, use_cpu=DEVICE == "cpu")).create_optimizer()
    for own, expected in zip(ours.param_groups, stock.param_groups, strict=True):
        assert list(map(id, own["params"])) == list(map(id, expected["params"])) != []
        assert own["weight_decay"] == expected["weight_decay"]


def test_several_passes_with_chosen_targets_resume_exactly(rhythm_model, store):
    settings = {"num_iterations": 2, "prompts_per_update": 1, "importance_sampling_level": "sequence", "eval_steps": 2}
    own = {f"train__{name}": value for name, value in settings.items()}
    config = tiny_config(rhythm_model, lora__target_modules="q_proj, down_proj", eval__episodes=2, **own)
    straight, stopped = train_here(store, config), train_here(store, config, stopping_at("grpo", 2))
    resume_here(stopped)
    assert_same_run(straight, stopped)
    assert torch.load(straight.latest_checkpoint()[1] / "optimizer.pt")["state"][0]["step"] == 4 * 2 * 2
    assert {name.split(".")[-3] for name in weights(straight.final_adapter)} == {"q_proj", "down_proj"}


@pytest.mark.parametrize("targets", ["v_proj", "k_proj, mlp.up_proj", "down_proj"])
def test_the_fast_path_trains_some_targets_as_the_plain_one_does(targets, model):
    fast = with_new_adapter(load_base(model, DEVICE, "fp32"), Lora(target_modules=targets), 0)
    nudge(fast.model, 0)
    trained = [weight for weight in fast.model.parameters() if weight.requires_grad]
    gradients = []
    for policy in (fast, replace(fast, plain_reason="asked for")):
        logprobs, _ = completion_logprobs(policy, [[0, 9, 8]] * 2, [[5, 6], [5, 7, 4]])
        gradients.append(torch.autograd.grad(logprobs.sum(), trained))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("wrong", ["v_prog", "mlp", "lm_head"])
def test_a_target_that_is_no_linear_layer_of_the_blocks_is_refused(wrong, model):
    with pytest.raises(InputError, match=rf"lora\.target_modules.*{wrong}"):
        with_new_adapter(load_base(model, "cpu", "fp32"), Lora(target_modules=["q_proj", wrong]), 0)


@pytest.mark.skipif(sys.platform == "win32", reason="It cannot sync a folder.")
def test_nothing_is_deleted_until_what_replaces_it_is_on_the_disk(rhythm_model, store, monkeypatch):
    synced, lacking, real_unlink = set(), [], os.unlink
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    def unlink(path, **options):
        (run,) = store.runs()
        if Path(path).name == "optimizer.pt":
            is_warm_starts = "dir_fd" in options  # its whole folder goes, once the start is saved
            newest = run.start_adapter if is_warm_starts else run.latest_checkpoint()[1]
            needed = [*newest.iterdir(), newest, newest.parent, *([] if is_warm_starts else [run.metrics_log()])]
            lacking.append([each for each in needed if each.stat().st_ino not in synced])
            synced.clear()  # so that a number which is used again proves nothing
        real_unlink(path, **options)

    config = tiny_config(rhythm_model, warm_start__steps=1, train__max_steps=2, train__save_steps=1)
    train_here(store, config, lambda run: monkeypatch.setattr(os, "unlink", unlink) or Reporter(run))
    monkeypatch.undo()
    assert lacking == [[], []]


@pytest.mark.parametrize("level", choices("importance_sampling_level"))
def test_the_gradient_of_kl_is_the_unbiased_one_at_either_ratio_level(level, model):
    """For a token sampled from the old policy, that is its ratio times its log-prob's excess over the reference's."""
    old, reference, logprobs = -torch.rand(3, 2, 4, generator=torch.Generator().manual_seed(0))
    batch = make_batch([TrainingRow([0], [5] * 4, advantage=0.0)] * 2, 1, 8, torch.device("cpu"))
    batch.old_logprobs, batch.reference_logprobs = old, reference
    config = tiny_config(model, train__beta=1.0, train__importance_sampling_level=level)
    loss, _ = grpo_loss(batch, logprobs.requires_grad_(), torch.zeros(2, 4), config, lambda values: values)
    (gradient,) = torch.autograd.grad(loss, logprobs)
    torch.testing.assert_close(gradient, (logprobs - old).exp() * (logprobs - reference) / 8)


def test_a_resume_finishes_the_pruning_that_a_crash_cut_short(model, store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "remove_folder", lambda _: 1 / 0)
        run = train_here(store, tiny_config(model, train__max_steps=2, train__save_steps=1, train__save_total_limit=1))
    assert list(run.checkpoints()) == [1, 2]
    resume_here(run)
    assert list(run.checkpoints()) == [2]
