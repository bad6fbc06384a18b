"""TRL's trainer is the oracle: on the same samples, each update's gradients equal stock TRL's."""

from statistics import fmean

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from grpo_lab.config.sections import Decoding
from grpo_lab.models.adapters import save_adapter
from grpo_lab.models.loading import load_base
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.losses import LOSSES
from grpo_lab.training.memory_plan import MemoryPlan
from tests.support.tiny import DEVICE, Spaces, save_model, tiny_config, with_random_adapter
from tests.support.trl_oracle import our_gradients, our_loop, trls_gradients

PROMPTS, SAMPLES, LENGTH, TEMPERATURE = 4, 4, 12, 0.8
# The later passes meet a policy that has moved far enough for some ratios to be clipped.
THREE_PASSES = {"num_iterations": 3, "optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant"}
CLIP_RANGES = {name: {"epsilon": 0.02, "epsilon_high": 1.02 if name == "cispo" else 0.03} for name in LOSSES}
# TRL 1.14 corrects KL with the sequence's ratio, which later releases have mended. test_training_loop.py checks ours.
GSPO = {"importance_sampling_level": "sequence", "use_bias_correction_kl": False}


class UnpaddedTrl(GRPOTrainer):
    """TRL pads on the left without position ids, which is wrong for GPT-2. Here each row goes alone."""

    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, keep, **options):
        rows = []
        for ids, mask in zip(input_ids, attention_mask, strict=True):
            first = int(mask.argmax())
            rows.append(
                super()._get_per_token_logps_and_entropies(
                    model, ids[None, first:], mask[None, first:], keep, **options
                )
            )
        logprobs, entropies, _ = zip(*rows, strict=True)
        return torch.cat(logprobs), None if entropies[0] is None else torch.cat(entropies), None


@pytest.mark.parametrize(
    ("model_type", "settings", "plan"),
    [
        *((name, {}, MemoryPlan(2, 2, False)) for name in ("llama", "qwen2", "qwen3", "gpt2")),
        *(("llama", {"loss_type": name}, MemoryPlan(1, 4, False)) for name in ("grpo", "dr_grpo", "sapo")),
        ("llama", {"loss_type": "cispo", "epsilon_high": 5.0}, MemoryPlan(1, 4, False)),
        ("llama", {"scale_rewards": "batch", "use_bias_correction_kl": False}, MemoryPlan(2, 2, True)),
        ("llama", {"scale_rewards": "none", "mask_truncated_completions": True}, MemoryPlan(2, 2, False)),
        # These average within a micro-batch, which TRL fills at random: only a single one is comparable.
        ("llama", {"loss_type": "bnpo", "entropy_coef": 0.05, "beta": 0.0}, MemoryPlan(4, 1, False)),
        ("llama", {"top_entropy_quantile": 0.3, "entropy_coef": 0.05}, MemoryPlan(4, 1, False)),
        *(
            (
                "llama",
                {"loss_type": name, **level} | THREE_PASSES | CLIP_RANGES[name],
                MemoryPlan(4, 1, False) if name == "bnpo" else MemoryPlan(2, 2, False),
            )
            for name in LOSSES
            for level in ({}, GSPO)
        ),
        (
            "llama",
            THREE_PASSES | {"optim": "adamw_torch", "adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 0.5},
            MemoryPlan(4, 1, False),
        ),
    ],
    ids=str,
)
def test_gradients_equal_stock_trl(model_type, settings, plan, tmp_path, store, spaces_env, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    name = save_model(tmp_path / "base", model_type, stop_often=True)
    settings = {"beta": 0.5, "max_grad_norm": 0.0, "max_steps": 1} | settings
    config = tiny_config(
        name,
        env__name="spaces",
        sampling__max_completion_length=LENGTH,
        sampling__temperature=TEMPERATURE,
        train__prompts_per_step=PROMPTS,
        **{f"train__{key}": value for key, value in settings.items()},
    )
    run, policy = store.create(config), with_random_adapter(load_base(name, DEVICE, "fp32"))
    assert policy.fast
    save_adapter(policy.model, tmp_path / "start")
    responses, act = [], model_actor(policy, Decoding.of(config.sampling))

    def recording(requests):
        responses.extend(act(requests))
        return responses

    ours = our_gradients(run, policy, recording, plan)
    assert len({len(each.prompt_ids) for each in responses}) > 1
    assert {each.reply.finished for each in responses} == {True, False}

    def layer(layer_name):
        return lambda **_: [Spaces(config.env).reset(0).step(each.reply).layers[layer_name] for each in responses]

    stock = (UnpaddedTrl if model_type == "gpt2" else GRPOTrainer)(
        model=PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(name), tmp_path / "start", is_trainable=True
        ),
        processing_class=AutoTokenizer.from_pretrained(name),
        reward_funcs=[layer(each) for each in config.rewards],
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * PROMPTS}),
        rollout_func=lambda *_: {
            "prompt_ids": [each.prompt_ids for each in responses],
            "completion_ids": [each.completion_ids for each in responses],
            "logprobs": None,
        },
        args=GRPOConfig(
            output_dir=tmp_path / "stock",
            use_cpu=DEVICE == "cpu",
            bf16=False,
            gradient_checkpointing=False,
            disable_dropout=True,
            save_strategy="no",
            report_to="none",
            reward_weights=list(config.rewards.values()),
            num_generations=SAMPLES,
            max_completion_length=LENGTH,
            temperature=TEMPERATURE,
            per_device_train_batch_size=plan.prompts_per_micro_batch * SAMPLES,
            gradient_accumulation_steps=plan.micro_batches,
            logging_steps=1,
            **settings | {"max_steps": config.train.num_iterations},  # TRL counts each update as a step
        ),
    )
    expected = trls_gradients(stock)
    assert len(ours) == len(expected) == config.train.num_iterations
    assert (expected.norm(dim=1) > 1e-3).all()
    assert ((ours - expected).norm(dim=1) < 1e-4 * expected.norm(dim=1)).all()

    (logged,) = run.metrics()
    if "epsilon" in settings and settings["loss_type"] != "sapo":
        assert logged["cispo_clip_ratio" if settings["loss_type"] == "cispo" else "clip_ratio/region_mean"] > 0
    if plan.micro_batches == 1:  # so that the means are over the same rows
        updates = stock.state.log_history[:-1]
        assert logged["loss"] == pytest.approx(updates[-1]["loss"], abs=1e-5)
        for name in updates[0]:
            if name.startswith(("kl", "entropy", "clip_ratio/", "policy_loss")):
                assert logged[name] == pytest.approx(fmean(each[name] for each in updates), rel=1e-3, abs=1e-5), name


def test_a_step_runs_each_prompt_once_for_the_policy_and_the_opening_once_a_run_for_the_reference(
    model, store, spaces_env
):
    config = tiny_config(model, env__name="spaces", sampling__max_completion_length=1, train__max_steps=2)
    run, policy, seen = store.create(config), with_random_adapter(load_base(model, DEVICE, "fp32")), []
    embedding = policy.transformer.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, ids: seen.append((module is embedding, ids[0].numel())))
    actor = model_actor(policy, Decoding.of(config.sampling))
    our_loop(run, policy, actor, MemoryPlan(2, 1, False)).train(Reporter(run))
    own, reference = ([count for is_own, count in seen if is_own == wanted] for wanted in (True, False))
    assert own[1::2] == [2, 2]  # after sampling, only each prompt's last token
    opening, *later = reference
    assert opening >= 32 and later == [own[0] - opening, own[2] - opening]
