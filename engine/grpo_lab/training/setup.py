"""Deciding what a run trains on, loading it, and saying what was chosen."""

import torch
from peft import LoraConfig, PeftConfig

from grpo_lab.config.backends import FANCY_ADAPTERS, IMAGES, check_backends, chosen_sampler, refuse_if_lacking
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import check_environment
from grpo_lab.evaluation.held_out import evaluation_size
from grpo_lab.models.download import local_folder
from grpo_lab.models.loading import check_stored_quantization, load_for_run, needs_four_bits
from grpo_lab.models.policy import Policy
from grpo_lab.models.quantization import is_quantised
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run


def fix_quantization(reporter: Reporter) -> None:
    """Auto chooses before anything is trained, and never again: an adapter belongs with the weights that it met."""
    run = reporter.run
    if run.has_begun:
        return
    check_stored_quantization(run.config)
    if run.config.quantization == "auto" and needs_four_bits(run.config):
        run.fix_setting("quantization", "4bit")


def load_for(reporter: Reporter, task: Task) -> Policy:
    """Prepare the task, and load the base model."""
    config = reporter.run.config
    check_backends(config)  # again, as a run may be resumed on another machine
    task.prepare()
    check_environment(config, task.env)
    too_few = config.eval.episodes and not evaluation_size(task)
    reporter.record_notes([*task.notes, *(["Too few rows are held out to evaluate on."] if too_few else [])])
    base = load_for_run(reporter.run)
    if base.vision:
        refuse_if_lacking(config, IMAGES)
    if config.adapter and not config.lora.all_weights and not _is_plain_lora(_first_adapter(reporter.run)):
        refuse_if_lacking(config, FANCY_ADAPTERS)
    reporter.record_setup(_describe(config, base))
    return base


def _first_adapter(run: Run) -> str:
    """The run's own copy, once it has one: the original may be gone by then."""
    if run.start_adapter.exists():
        return str(run.start_adapter)
    return local_folder(str(run.config.adapter), run.config.adapter_revision)


def _is_plain_lora(adapter: str) -> bool:
    config = PeftConfig.from_pretrained(adapter)
    extras = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters")
    return type(config) is LoraConfig and not any(getattr(config, name) for name in extras)


def _describe(config: RunConfig, base: Policy) -> dict[str, str]:
    backend, dtype = config.backend, base.model.dtype
    scaling = " with loss scaling" if dtype == torch.float16 else ""
    setup = {"device": base.device.type, "precision": str(dtype).removeprefix("torch.") + scaling}
    if is_quantised(base.model):
        setup["quantization"] = f"4-bit {base.model.config.quantization_config.bnb_4bit_quant_type.upper()}"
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
