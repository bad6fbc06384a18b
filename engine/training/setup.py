"""Settling what a run trains on, loading it, and saying what was chosen."""

import torch
from peft import LoraConfig, PeftConfig

from engine.backends.quantization import is_quantised
from engine.backends.support import FANCY_ADAPTERS, IMAGES, check_backends, chosen_sampler, refuse_if_lacking
from engine.config import RunConfig
from engine.config_files import store_setting
from engine.evaluation.held_out import evaluation_size
from engine.models.loading import load_for_run, needs_four_bits
from engine.models.policy import Policy
from engine.runs.run import Run
from engine.settling import check_gaps
from engine.task import Task
from engine.training.reporter import Reporter


def fix_quantization(reporter: Reporter) -> None:
    """Auto chooses before anything is trained, and never again: an adapter belongs with the weights that it met."""
    run = reporter.run
    has_begun = run.start_adapter.exists() or run.checkpoints("warm_start")
    if run.config.quantization == "auto" and not has_begun and needs_four_bits(run.config):
        store_setting(run.folder / "config.toml", "quantization", "4bit")
        reporter.run = Run(run.folder)


def load_for(reporter: Reporter, task: Task) -> Policy:
    """Prepare the task, and load the base model."""
    config = reporter.run.config
    check_backends(config)  # again, as a run may be resumed on another machine
    task.prepare()
    check_gaps(config, task.env)
    too_few = config.eval.episodes and not evaluation_size(task)
    reporter.record_notes([*task.notes, *(["Too few rows are held out to evaluate on."] if too_few else [])])
    base = load_for_run(reporter.run)
    if base.vision:
        refuse_if_lacking(config, IMAGES)
    if config.adapter and not config.lora.all_weights and not _is_plain_lora(config.adapter):
        refuse_if_lacking(config, FANCY_ADAPTERS)
    reporter.record_setup(_describe(config, base))
    return base


def _is_plain_lora(adapter: str) -> bool:
    config = PeftConfig.from_pretrained(adapter)
    extras = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters")
    return type(config) is LoraConfig and not any(getattr(config, name) for name in extras)


def _describe(config: RunConfig, base: Policy) -> dict[str, str]:
    backend, dtype = config.backend, base.model.dtype
    scaling = " with loss scaling" if dtype == torch.float16 else ""
    setup = {"device": base.device.type, "precision": str(dtype).removeprefix("torch.") + scaling}
    if is_quantised(base.model):
        setup["quantization"] = "4-bit NF4"
    if config.train.optim == "adamw_8bit":
        setup["optimiser"] = "8-bit AdamW"
    if backend.trainer == "unsloth":
        return setup | {"path": "Unsloth, with its fast_inference"}
    setup["path"] = "shared-prefix fast path" if base.fast else f"plain path, as {base.plain_reason}"
    if config.torch_compile:
        setup["compiler"] = "torch.compile"
    if chosen_sampler(config) == "vllm":
        width = f" over {backend.tensor_parallel} GPUs" if backend.tensor_parallel > 1 else ""
        setup["sampler"] = "sampled by a vLLM server" if backend.vllm_url else f"sampled by vLLM{width}"
    return setup
