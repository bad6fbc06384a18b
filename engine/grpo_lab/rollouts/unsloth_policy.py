"""Unsloth as the model of GRPO: its kernels for the update, and its `fast_inference` for sampling.

Its patches act only on the models that it loads, so the warm start and the evaluation keep the native path.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig

from grpo_lab.core.errors import InputError
from grpo_lab.models.adapters import save_adapter
from grpo_lab.models.policy import Policy
from grpo_lab.models.quantization import is_quantised
from grpo_lab.rollouts.vllm_sampler import Prompts, VllmSampler, context_length, generate_here
from grpo_lab.runs.run import Run

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # for which it has its own layers, and our fast path is checked


def load_with_unsloth(run: Run, base: Policy) -> Policy:
    """The run's start, trainable."""
    config, kind, dtype = run.config, base.model.config.model_type, base.model.dtype
    if kind not in MODEL_TYPES:
        raise InputError(f"backend.trainer: Unsloth is set up for {', '.join(MODEL_TYPES)}, and this model is {kind}.")
    os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_VLLM_BNB_AUTO_INSTALL": "0"}
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(_scratch(run) / "compiled")  # or it writes to the working folder
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        model_name=str(run.start_adapter),  # it loads the base that the adapter names, and the adapter onto it
        use_exact_model_name=True,  # and not Unsloth's own upload of a model with that name
        max_seq_length=context_length(config, base),
        dtype=dtype,
        load_in_4bit=is_quantised(base.model),
        use_gradient_checkpointing=config.gradient_checkpointing != "off" and "unsloth",
        fix_tokenizer=False,
        trust_remote_code=False,
        fast_inference=True,
        gpu_memory_utilization=config.backend.vllm_memory,
        max_lora_rank=PeftConfig.from_pretrained(str(run.start_adapter)).r,
        random_state=config.seed,
    )
    if not hasattr(model, "vllm_engine"):  # where it cannot, it only prints a line
        raise InputError("backend.trainer: Unsloth cannot use its fast_inference on this GPU. The log says why.")
    FastLanguageModel.for_training(model)
    model.forward = torch.autocast(base.device.type, dtype)(model.forward)  # as under its own trainers
    return replace(base, model=model, plain_reason="Unsloth's kernels take its place")


class UnslothSampler(VllmSampler):
    """Its engine shares the base weights with the model, and gets the adapter as a LoRA request."""

    def __init__(self, run: Run, policy: Policy, step: Callable[[], int]) -> None:
        super().__init__(run.config, policy, step)
        self.folder, self.request = _scratch(run) / "adapter", None

    def sync(self) -> None:
        save_adapter(self.policy.model, self.folder)
        self.request = self.policy.model.load_lora(str(self.folder))  # with a new id, so nothing stale is reused

    def generate(self, prompts: Prompts, settings: list[dict[str, Any]]) -> tuple[Prompts, Any]:
        return generate_here(self.policy.model.fast_generate, prompts, settings, lora_request=self.request)


def _scratch(run: Run) -> Path:
    return run.folder / ".unsloth"
