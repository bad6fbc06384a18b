"""QLoRA and 8-bit AdamW, on the real bitsandbytes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.inference.resident import policy_for
from grpo_lab.models import loading
from grpo_lab.models.loading import load_base, load_for_run
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.sampler import sample
from grpo_lab.runs.choices import choose
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work
from tests.support.tiny import DEVICE, save_model, stopping_at, tiny_config, train_here, with_random_adapter


def adapter_of(run):
    return load_file(run.final_adapter / "adapter_model.safetensors")


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_the_fast_path_over_4_bits_equals_the_plain_one_over_the_same_weights_unpacked(tmp_path, model_type):
    name = save_model(tmp_path, model_type)
    base, unpacked = load_base(name, DEVICE, "fp32", "4bit"), load_base(name, DEVICE, "fp32", "4bit")
    unpacked.model.dequantize()
    prompts = [[0, 9, 8, 7], [0, 9, 8, 7], [0, 9, 5]]
    ours, plain = with_random_adapter(base), with_random_adapter(unpacked)
    completions = sample(ours, prompts, [1, 2, 3], Decoding(6))  # first, as bitsandbytes may repack when sampling
    results = []
    for policy in (ours, type(plain)(plain.model, plain.encoder, "the reference")):
        logprobs, _ = completion_logprobs(policy, prompts, completions)
        logprobs.sum().backward()
        gradients = [weight.grad.flatten() for weight in policy.model.parameters() if weight.requires_grad]
        results.append((logprobs, torch.cat(gradients)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    whole = with_random_adapter(load_base(name, DEVICE, "fp32"))
    assert ours.fast and base.model.get_memory_footprint() < 0.7 * whole.model.get_memory_footprint()
    assert not torch.allclose(completion_logprobs(whole, prompts, completions)[0], results[0][0], atol=1e-2)


def test_qlora_with_8_bit_adamw_keeps_its_adapter_in_fp32_and_resumes_exactly(store, rhythm_model):
    settings = {"quantization": "4bit", "train__optim": "adamw_8bit", "lora__rank": 64, "precision": "bf16"}
    settings["warm_start__steps"] = 2
    config = tiny_config(rhythm_model, **settings)
    whole, halted = train_here(store, config), train_here(store, config, stopping_at("grpo", 2))
    assert halted.saved_step() == 2
    halted.resume()
    work(Reporter(halted))
    assert whole.status().setup["quantization"] == "4-bit NF4" and "fast" in whole.status().setup["path"]
    assert whole.metrics()[0]["kl"] == 0 < whole.metrics()[-1]["kl"]
    torch.testing.assert_close(adapter_of(halted), adapter_of(whole), rtol=0, atol=0)
    assert all(not torch.equal(each, each.bfloat16().float()) for each in adapter_of(whole).values())
    state = torch.load(whole.latest_checkpoint()[1] / "optimizer.pt")["state"][0]
    assert "torch.uint8" in str(state)


def test_what_auto_chose_holds_for_the_runs_life(store, model, spaces_env, monkeypatch):
    config = tiny_config(model, env__name="spaces", train__max_steps=2)
    runs = {}
    for memory in (10**5, 10**10):
        monkeypatch.setattr(loading, "total_memory", lambda _, memory=memory: memory)
        runs[memory] = train_here(store, config, stopping_at("grpo", 1))
    for memory, other in ((10**5, 10**10), (10**10, 10**5)):
        monkeypatch.setattr(loading, "total_memory", lambda _, other=other: other)
        run = store.get(runs[memory].id)
        run.resume()
        work(Reporter(run))
        assert run.status().state == "finished"
        assert getattr(load_for_run(store.get(run.id)).model, "is_loaded_in_4bit", False) == (memory < other)
        in_chat = policy_for(choose(store.get(run.id), "trained"), training=False)
        assert getattr(in_chat.transformer, "is_loaded_in_4bit", False) == (memory < other)


def test_4_bit_weights_cannot_all_be_trained(model):
    with pytest.raises(ConfigError, match=r"lora\.all_weights: 4-bit"):
        tiny_config(model, quantization="4bit", lora__all_weights=True)


@pytest.mark.parametrize("way", ["alone", "through an index", "through the config"])
def test_pickled_weights_are_refused(tmp_path, model, way):
    folder = shutil.copytree(model, tmp_path / "pickled")
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / ("pytorch_model.bin" if way == "alone" else "adapter_model.bin"))
    if way == "through the config":
        config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "adapter_model.bin"}
        (folder / "config.json").write_text(json.dumps(config))
    else:
        (folder / "model.safetensors").unlink()
    if way == "through an index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="safetensors"):
        load_base(str(folder), "cpu")
