"""Precision, running out of memory, vLLM's side of training, and what is refused."""

import os
import re
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import trl
from accelerate import Accelerator
from packaging.version import Version
from safetensors.torch import load_file
from transformers import AutoConfig
from trl.generation import vllm_generation

from grpo_lab.config import backends
from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import ConfigError
from grpo_lab.models import devices
from grpo_lab.models.loading import load_base
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.sampler import sample
from grpo_lab.rollouts import model_actor
from grpo_lab.rollouts.vllm_sampler import VllmSampler, attach_vllm
from grpo_lab.training import gradients, memory_plan, pipeline
from tests.support.paths import ROOT
from tests.support.runs import resume_here
from tests.support.tiny import DEVICE, save_model, stopping_at, tiny_config, train_here, with_random_adapter


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("device", "has_bf16", "expected"),
    [("cuda", True, "bf16"), ("cuda", False, "fp16"), ("cpu", True, "bf16"), ("cpu", False, "fp32")],
)
def test_auto_takes_the_precision_that_the_hardware_is_fast_at(device, has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert devices.choose_dtype("auto", torch.device(device)) == devices.DTYPES[expected]


def test_in_fp16_an_infinite_gradient_skips_its_step_and_halves_the_scale_for_good(
    model, store, spaces_env, monkeypatch
):
    settings = {"precision": "fp16", "train__beta": 0.0, "train__save_steps": 1, "train__max_steps": 3}
    config, real, calls = tiny_config(model, env__name="spaces", **settings), gradients.completion_logprobs, []

    def overflowing_in_step_two(*arguments):
        calls.append(real(*arguments))
        calls[-1][0].register_hook(lambda gradient: gradient * (1e6 if len(calls) == 2 else 1))  # finite in fp32
        return calls[-1]

    monkeypatch.setattr(gradients, "completion_logprobs", overflowing_in_step_two)
    run = train_here(store, config, stopping_at("grpo", 2))
    resume_here(run)
    assert run.status().setup["precision"] == "float16 with loss scaling"
    assert [(each["loss_scale"], each.get("skipped_updates")) for each in run.metrics()] == [
        (1024, None),
        (512, 1),
        (512, None),
    ]
    first, second, third = map(weights, run.checkpoints().values())
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    assert all(third[name].isfinite().all() and not torch.equal(third[name], first[name]) for name in first)
    exact = train_here(store, tiny_config(model, env__name="spaces", train__beta=0.0, train__max_steps=1))
    assert run.metrics()[0]["grad_norm"] == pytest.approx(exact.metrics()[0]["grad_norm"], rel=0.3)  # so unscaled


def short_of_memory(real, most_rows, when):
    """Backward, it fails half-way: the last layers have their gradients, and the first have not."""

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def call(policy, prompts, *arguments, **options):
        if len(prompts) <= most_rows():
            return real(policy, prompts, *arguments, **options)
        if when == "forward":
            run_out()
        first = next(weight for weight in policy.model.parameters() if weight.requires_grad)
        hook = first.register_hook(lambda _: (hook.remove(), run_out()))
        return real(policy, prompts, *arguments, **options)

    return call


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_running_out_of_memory_changes_nothing_but_the_chunks(when, rhythm_model, store, monkeypatch):
    """bnpo and the entropy bonus are means over a micro-batch, so smaller micro-batches would change them."""
    monkeypatch.setattr(memory_plan, "CPU_ACTIVATION_BYTES", 0)  # two micro-batches, of four rows
    settings = {"loss_type": "bnpo", "entropy_coef": 0.05, "beta": 0.0, "max_steps": 2, "optim": "sgd"}
    own = {f"train__{key}": value for key, value in settings.items()}
    config = tiny_config(rhythm_model, device="cpu", warm_start__steps=1, warm_start__optim="sgd", **own)
    roomy = train_here(store, config)

    limits = iter([8, 4])  # the warm start fits. So does the first micro-batch, whose gradients can then be lost.
    tight_logprobs = short_of_memory(completion_logprobs, lambda: next(limits, 1), when)
    monkeypatch.setattr(gradients, "completion_logprobs", tight_logprobs)
    monkeypatch.setattr(model_actor, "sample", short_of_memory(sample, lambda: 3, "forward"))
    tight = train_here(store, config)
    assert tight.status().state == "finished" and "smaller chunks" in tight.status().notes[0]
    for key in ("reward", "loss", "grad_norm"):
        assert [each[key] for each in tight.metrics()] == pytest.approx([each[key] for each in roomy.metrics()], 1e-3)
    torch.testing.assert_close(weights(tight.final_adapter), weights(roomy.final_adapter), atol=1e-6, rtol=0)


def test_a_run_fails_for_memory_only_when_one_row_does_not_fit(rhythm_model, store, monkeypatch):
    sizes = []
    never = short_of_memory(completion_logprobs, lambda: 0, "forward")
    monkeypatch.setattr(gradients, "completion_logprobs", lambda *given: sizes.append(len(given[1])) or never(*given))
    status = train_here(store, tiny_config(rhythm_model, warm_start__steps=1)).status()
    assert sizes == [8, 4, 2, 1] and "Memory ran out" in status.failure.cause


def test_the_memory_plan_allows_for_all_that_the_backward_pass_keeps(tmp_path):
    """In the 3B presets' proportions and settings, where the plan decides whether 15 GB are enough."""
    shape = {"hidden_size": 256, "intermediate_size": 1376, "num_attention_heads": 8, "num_key_value_heads": 1}
    name = save_model(tmp_path, "qwen2", head_dim=32, **shape)
    policy = with_random_adapter(load_base(name, DEVICE, "fp16", "4bit"))

    def kept_bytes(length):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            completion_logprobs(policy, [[0, 9]] * 2, [[first] * length for first in (5, 6)])
        return sum(kept.values())

    allowed = memory_plan.activation_bytes_per_token(policy) / memory_plan.MEMORY_SHARE
    assert 0 < (kept_bytes(48) - kept_bytes(16)) / 64 < allowed


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])  # whose head is renamed as transformers loads it
def test_vllm_gets_merged_copies_under_the_bases_names_and_the_base_stays_as_it_is(model_type, tmp_path, monkeypatch):
    model = save_model(tmp_path / "base", model_type)
    base = load_base(model, DEVICE, "fp32")
    base.model.register_buffer("routing_bias", torch.ones(2))
    policy, before = with_random_adapter(base), {name: each.clone() for name, each in base.model.state_dict().items()}
    received = {}

    # vLLM needs a GPU, but TRL's side of the exchange is real. TRL 1.14 loads weights, and 1.21 reloads them.
    engine = MagicMock()
    runner = engine.llm_engine.model_executor.driver_worker.model_runner
    runner.model.load_weights = received.update
    runner.reload_weights = lambda weights_iterator, is_checkpoint_format: received.update(weights_iterator)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda min_version="0": min_version < "0.31")
    monkeypatch.setattr(vllm_generation, "LLM", lambda **_: engine, raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # where TRL names the process's rank
    actors = SimpleNamespace(policy=policy, process_group=SimpleNamespace(size=1))
    attach_vllm(actors, tiny_config(model), Accelerator(cpu=DEVICE == "cpu"), lambda: 0)
    actors.sampler.sync()

    stored = load_file(tmp_path / "base" / "model.safetensors")
    if Version(trl.__version__) >= Version("1.21"):
        assert received.keys() == {*stored, "routing_bias"}
    received.pop("routing_bias", None)
    served, report = type(base.model).from_pretrained(
        None, config=AutoConfig.from_pretrained(model), state_dict=received, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    prompt, completion = [0, 40, 50], [60]
    theirs = served.to(DEVICE)(torch.tensor([prompt], device=DEVICE)).logits[0, -1].log_softmax(0)[completion]
    torch.testing.assert_close(theirs, completion_logprobs(policy, [prompt], [completion])[0][0], atol=1e-4, rtol=0)
    torch.testing.assert_close(base.model.state_dict(), before, atol=0, rtol=0)


def test_a_sampler_with_other_probabilities_is_synced_each_step_and_weighed_by_importance(
    model, store, spaces_env, monkeypatch
):
    """vLLM itself needs a GPU. Its stand-in draws as ours does, and reports each token as half as likely."""
    synced = []

    class StandIn(VllmSampler):
        def sync(self):
            synced.append(self.step())

        def generate(self, prompts, settings):
            drawn = sample(
                self.policy, prompts, [each["seed"] for each in settings], Decoding(settings[0]["max_tokens"])
            )
            halved = (completion_logprobs(self.policy, prompts, drawn)[0] - torch.tensor(2).log()).tolist()
            return drawn, [[[each] for each in row[: len(ids)]] for row, ids in zip(halved, drawn, strict=True)]

    def attach(actors, config, _accelerator, step):
        actors.sampler = StandIn(config, actors.policy, step)

    config = tiny_config(model, env__name="spaces", train__beta=0.0, train__max_steps=2)
    own = train_here(store, config).metrics()[0]
    monkeypatch.setattr(pipeline, "chosen_sampler", lambda _: "vllm")
    monkeypatch.setattr(pipeline, "attach_vllm", attach)
    other = train_here(store, config).metrics()[0]
    assert synced == [0, 1] and other["reward"] == own["reward"]
    assert other["grad_norm"] == pytest.approx(2 * own["grad_norm"], rel=1e-3)
    assert other["sampling/sampling_logp_difference/mean"] == pytest.approx(0.693, abs=1e-3)


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        (0, {"backend.trainer": "unsloth", "precision": "auto"}, "trainer: Unsloth .* without an NVIDIA GPU"),
        (0, {"backend.sampler": "vllm"}, "sampler: vLLM .* without an NVIDIA GPU"),
        (1, {"backend.trainer": "unsloth", "precision": "auto"}, "trainer: Unsloth is not installed"),
        (1, {"backend.sampler": "vllm"}, "sampler: vLLM is not installed"),
        (1, {"backend.trainer": "unsloth", "lora.all_weights": True}, "trainer: Unsloth .* All weights"),
        (1, {"backend.sampler": "vllm", "quantization": "4bit"}, "sampler: vLLM .* 4-bit"),
        (1, {"backend.parallel": "ddp"}, "processes: ddp needs two or more"),
        (1, {"backend.processes": 2}, "processes: each needs a GPU"),
        (2, {"backend.parallel": "fsdp"}, "parallel: FSDP .* LoRA"),
        (2, {"backend.parallel": "ddp", "train.prompts_per_step": 3}, "prompts_per_step: must be a multiple of the 2"),
        (2, {"backend.tensor_parallel": 2}, "tensor_parallel: is for vLLM"),
        (2, {"backend.sampler": "vllm", "backend.tensor_parallel": 2}, "tensor_parallel: must divide the 1"),
    ],
)
def test_what_cannot_run_is_refused_before_it_is_queued(gpus, settings, message, model, store, monkeypatch):
    monkeypatch.setattr(backends, "count_gpus", lambda: gpus)
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=message):
        store.create(tiny_config(model, device="auto", **settings))
    assert not store.runs()


def test_the_documented_table_is_the_one_that_refuses():
    page = (ROOT / "docs/back-ends.md").read_text(encoding="utf-8")
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if re.search(r"\| (yes|no) \|", line)]
    assert f"| Feature | {' | '.join(backends.BACK_ENDS.values())} |" in page
    assert rows == [
        [title, *("no" if name in feature.lacking else "yes" for name in backends.BACK_ENDS)]
        for title, feature in backends.FEATURES.items()
    ]
