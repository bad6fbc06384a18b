"""Which back ends a config asks for, what each can do, and refusing the rest. Imports no torch."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Literal, NamedTuple

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import ConfigError
from grpo_lab.core.hardware import count_gpus

BACK_ENDS = {"native": "Native", "ddp": "DDP", "fsdp": "FSDP", "vllm": "vLLM", "unsloth": "Unsloth"}
SETTINGS = {"ddp": "parallel", "fsdp": "parallel", "vllm": "sampler", "unsloth": "trainer"}
PLAIN_OPTIMISERS = ("adamw_torch_fused", "adamw_torch", "sgd")


class Feature(NamedTuple):
    lacking: tuple[str, ...]  # the back ends that cannot do it
    is_used: Callable[[RunConfig], object] = lambda _: False  # some show only once the model is loaded


def _optimisers(config: RunConfig) -> set[str]:
    return {config.train.optim, *([config.warm_start.optim] if config.warm_start.steps else [])}


IMAGES, FANCY_ADAPTERS = "Images", "Adapters other than plain LoRA"
FEATURES = {
    "LoRA": Feature(("fsdp",), lambda config: not config.lora.all_weights),
    "All weights": Feature(("unsloth",), lambda config: config.lora.all_weights),
    "4-bit weights": Feature(("fsdp", "vllm"), lambda config: config.quantization == "4bit"),
    "fp32": Feature(("unsloth",), lambda config: config.precision == "fp32"),
    "8-bit AdamW, Adafactor and Muon": Feature(("fsdp",), lambda config: _optimisers(config) - {*PLAIN_OPTIMISERS}),
    "Several GPUs or machines": Feature(("native", "unsloth"), lambda config: world_size(config) > 1),
    IMAGES: Feature(("vllm", "unsloth")),
    FANCY_ADAPTERS: Feature(("fsdp", "vllm", "unsloth")),
    "Training without an NVIDIA GPU": Feature(("vllm", "unsloth"), lambda config: not _has_gpu(config)),
    "Shared-prefix update": Feature(("unsloth",)),
    "Episodes, curricula, warm start, stop and resume": Feature(()),
}


def process_count(config: RunConfig) -> int:
    """On each machine. Auto keeps to one, as several GPUs have never been tried."""
    backend = config.backend
    takes_every_gpu = (backend.parallel != "auto" or backend.machines > 1) and _has_gpu(config)
    return backend.processes or (count_gpus() if takes_every_gpu else 1)


def world_size(config: RunConfig) -> int:
    return process_count(config) * config.backend.machines


def chosen_parallelism(config: RunConfig) -> Literal["ddp", "fsdp"] | None:
    if config.backend.parallel != "auto":
        return config.backend.parallel
    if world_size(config) == 1:
        return None
    return "ddp" if _first_lacking("fsdp", config) else "fsdp"


def chosen_sampler(config: RunConfig) -> Literal["native", "vllm"]:
    backend = config.backend
    if backend.sampler != "auto":
        return backend.sampler
    return "vllm" if backend.trainer == "unsloth" or backend.vllm_url else "native"


def asked_for(config: RunConfig) -> list[str]:
    """Unsloth brings its own way to vLLM, so its column alone holds for the two together."""
    engine = "unsloth" if config.backend.trainer == "unsloth" else chosen_sampler(config)
    return [name for name in (engine, chosen_parallelism(config)) if name and name != "native"]


def check_backends(config: RunConfig) -> None:
    for name in asked_for(config):
        if feature := _first_lacking(name, config):
            raise _refusal(name, feature)
    _check_world_size(config)
    _check_vllm(config)
    needs = {"unsloth": config.backend.trainer == "unsloth", "vllm": chosen_sampler(config) == "vllm"}
    for package in (package for package, is_needed in needs.items() if is_needed):
        if find_spec(package) is None:
            remedy = f"In GRPO Lab's folder, run: pip install '.[{package}]'"
            raise ConfigError({f"backend.{SETTINGS[package]}": f"{BACK_ENDS[package]} is not installed. {remedy}"})


def refuse_if_lacking(config: RunConfig, feature: str) -> None:
    for name in asked_for(config):
        if name in FEATURES[feature].lacking:
            raise _refusal(name, feature)


def _first_lacking(name: str, config: RunConfig) -> str | None:
    return next((title for title, each in FEATURES.items() if name in each.lacking and each.is_used(config)), None)


def _refusal(name: str, feature: str) -> ConfigError:
    message = f"{BACK_ENDS[name]} does not support this, which the run needs: {feature}. Choose auto, or change that."
    return ConfigError({f"backend.{SETTINGS[name]}": message})


def _has_gpu(config: RunConfig) -> bool:
    return config.device in ("auto", "cuda") and count_gpus() > 0


def _check_world_size(config: RunConfig) -> None:
    size, train = world_size(config), config.train
    if size == 1 and config.backend.parallel != "auto":
        raise ConfigError({"backend.processes": f"{config.backend.parallel} needs two or more, and there is one."})
    if size > 1 and config.device == "mps":
        raise ConfigError({"backend.processes": "several processes need NVIDIA GPUs, or the CPU."})
    if _has_gpu(config) and process_count(config) > count_gpus():
        raise ConfigError({"backend.processes": f"each needs a GPU of its own, and there are {count_gpus()}."})
    key = "train.prompts_per_update" if train.prompts_per_update else "train.prompts_per_step"
    shared = {key: train.prompts_per_update or train.prompts_per_step}
    shared |= {"warm_start.batch_size": config.warm_start.batch_size} if config.warm_start.steps else {}
    for key, count in shared.items():
        if count % size:
            raise ConfigError({key: f"must be a multiple of the {size} processes, which get equal shares."})


def _check_vllm(config: RunConfig) -> None:
    backend, is_used = config.backend, chosen_sampler(config) == "vllm"
    if backend.trainer == "unsloth" and not is_used:
        raise ConfigError({"backend.sampler": "Unsloth samples with its own vLLM. Choose auto."})
    if backend.vllm_url and (backend.trainer == "unsloth" or not is_used):
        raise ConfigError({"backend.vllm_url": "is for the vLLM sampler without Unsloth. Leave it empty."})
    if backend.tensor_parallel > 1 and (backend.vllm_url or not is_used):
        raise ConfigError({"backend.tensor_parallel": "is for vLLM in the run's processes. A server has its own flag."})
    if process_count(config) % backend.tensor_parallel:
        raise ConfigError({"backend.tensor_parallel": f"must divide the {process_count(config)} on each machine."})
