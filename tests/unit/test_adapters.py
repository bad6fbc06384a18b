"""Adapters never touch the base, and one that does not fit is refused."""

import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from grpo_lab.core.errors import InputError
from grpo_lab.hub.export import export_run
from grpo_lab.inference.resident import policy_for
from grpo_lab.models.adapters import is_same_model, with_adapter
from grpo_lab.models.loading import load_base
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.runs.choices import choose
from tests.support.tiny import nudge, save_model, tiny_config, train_here

IDS = [0, 40, 50, 60, 70]


def save_foreign_adapter(model, config, folder):
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).eval()
    nudge(stock, 0)
    stock.save_pretrained(folder)
    return stock


def test_the_base_is_bit_for_bit_the_same_after_100_switches_and_an_export(finished_run, rhythm_model, tmp_path):
    choices = [choose(finished_run, name)._replace(precision="bf16") for name in ("base", "trained")]
    replies = [completion_logprobs(policy_for(choice, False), [IDS], [IDS])[0].tolist() for choice in choices * 100]
    assert replies == replies[:2] * 100 and replies[0] != replies[1]
    export_run(finished_run, tmp_path, "me/adapter")
    base, trained = (policy_for(choice, False) for choice in choices)
    untouched = AutoModelForCausalLM.from_pretrained(rhythm_model, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(base.model.state_dict(), untouched, atol=0, rtol=0)
    assert trained.transformer.lm_head.weight is base.model.lm_head.weight  # held once


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(r=4, use_rslora=True, target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 2}),
        LoraConfig(use_dora=True, target_modules=["q_proj"]),
        LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        LoraConfig(target_modules=["q_proj", "lm_head", "embed_tokens"]),
        IA3Config(),
    ],
    ids=["rslora", "dora", "whole head", "lora on the head", "ia3"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_run_continues_from_an_adapter_made_elsewhere(config, model, tmp_path, store, spaces_env):
    stock = save_foreign_adapter(model, config, tmp_path / "foreign")
    run = train_here(store, tiny_config(model, env__name="spaces", adapter=str(tmp_path / "foreign")))
    assert run.status().state == "finished", run.status()
    assert run.metrics()[0]["kl"] == 0 < run.metrics()[-1]["kl"]
    start = with_adapter(load_base(model, "cpu", "fp32"), run.start_adapter)
    expected = stock(torch.tensor([IDS])).logits[0, -2].log_softmax(0)[IDS[-1]]
    torch.testing.assert_close(completion_logprobs(start, [IDS[:-1]], [IDS[-1:]])[0][0, 0], expected)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt's tokens"),
        (LoraConfig(init_lora_weights="pissa"), "rewrites the base"),
    ],
)
def test_an_adapter_that_cannot_share_a_base_is_refused(config, reason, model, tmp_path):
    save_foreign_adapter(model, config, tmp_path)
    with pytest.raises(InputError, match=reason):
        with_adapter(load_base(model, "cpu"), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("llama", {"hidden_size": 32}, "has shape"),
        ("llama", {"num_hidden_layers": 1}, "have no place"),
        ("gpt2", {}, "does not fit"),
    ],
)
def test_an_adapter_for_another_model_is_refused(model_type, settings, reason, finished_run, tmp_path):
    with pytest.raises(InputError, match=reason):
        with_adapter(load_base(save_model(tmp_path, model_type, **settings), "cpu"), finished_run.final_adapter)


def test_an_adapter_for_another_model_of_the_same_shape_is_refused(finished_run, model, store):
    config = tiny_config(model, adapter=str(finished_run.final_adapter), train__max_steps=1)
    assert "was made for" in train_here(store, config).status().failure.cause
    assert train_here(store, config.model_copy(update={"check_adapter_base": False})).status().state == "finished"


def test_a_base_is_known_by_its_weights_or_else_its_name(model, rhythm_model, tmp_path):
    namesake = shutil.copytree(rhythm_model, tmp_path / "tiny-llama")
    assert is_same_model(rhythm_model, str(namesake)) and not is_same_model(model, str(namesake))
    for twin in (
        "unsloth/qwen2.5-3b-instruct-unsloth-bnb-4bit",
        "C:\\hub\\models--Qwen--Qwen2.5-3B-Instruct\\snapshots\\1f",
    ):
        assert is_same_model(twin, "Qwen/Qwen2.5-3B-Instruct") and not is_same_model(twin, "Qwen/Qwen2.5-3B")


def test_an_adapter_with_a_weight_missing_is_refused(model, tmp_path):
    save_foreign_adapter(model, LoraConfig(), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(InputError, match="it lacks"):
        with_adapter(load_base(model, "cpu"), tmp_path)


def test_an_adapter_that_changes_base_weights_is_refused(model, tmp_path):
    save_foreign_adapter(model, LoraConfig(), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.lm_head.weight": torch.zeros(450, 64)}, file)
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        with_adapter(load_base(model, "cpu"), tmp_path)
