"""PEFT adapters on a base model.

Each adapter gets its own copy of the model's modules over the same weight tensors. Nothing is
toggled or merged, so the base cannot change and any number of policies can run at once.
"""

import filecmp
import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from peft.tuners import lora
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from grpo_lab.config.sections import Lora
from grpo_lab.core.errors import InputError
from grpo_lab.core.settings import suggest
from grpo_lab.models.fast.attention import language_model
from grpo_lab.models.fast.projection import is_plain_lora, projection
from grpo_lab.models.policy import Policy

_QUANTISED = re.compile(r"(-(unsloth|bnb|[48]bit))+$")
ADAPTER = "default"
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def with_new_adapter(base: Policy, settings: Lora, seed: int) -> Policy:
    torch.manual_seed(seed)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=_targets(base, settings.target_modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.model.modules()),
    )
    return _adapted(base, config)


def with_adapter(base: Policy, source: str | Path, trainable: bool = False, check_base: bool = False) -> Policy:
    """`source` is a folder or a Hub id. An adapter that does not fit is refused, never half loaded."""
    config = PeftConfig.from_pretrained(str(source))
    reason = _why_unusable(config)
    if reason:
        raise InputError(f"adapter: {source} cannot be used, as {reason}.")
    made_for = config.base_model_name_or_path
    config.inference_mode = not trainable
    config.revision = None
    if isinstance(config, LoraConfig):
        config.lora_dropout = 0.0
    weights = _without_copies_of_the_base(load_file(_adapter_file(source)), base)
    try:
        policy = _adapted(base, config)
        _check_fit(weights, get_peft_model_state_dict(policy.model, save_embedding_layers=False))
    except ValueError as error:
        raise InputError(
            f"adapter: {source}, made for {made_for}, does not fit {base.model.name_or_path}: {error}"
        ) from None
    if base.vision and any(_language_part(base) not in name and "lm_head" not in name for name in weights):
        raise InputError(f"adapter: {source} cannot be used, as it changes the vision tower, which stays frozen.")
    if check_base and made_for and not is_same_model(made_for, base.model.name_or_path):
        raise InputError(
            f"adapter: {source} was made for {made_for}, not {base.model.name_or_path}. Use that model or, if they "
            "are the same under two names, set check_adapter_base to false."
        )
    set_peft_model_state_dict(policy.model, weights)
    return policy


def frozen_copy(policy: Policy) -> Policy:
    """A copy with the adapter as it is now, over the same base weights."""
    return replace(policy, model=_over_the_same_weights(policy.model).requires_grad_(False).eval())


def save_adapter(model: PeftModel, folder: Path) -> None:
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)


def load_adapter_weights(model: PeftModel, folder: Path) -> None:
    """Overwrites the weights of the model's adapter."""
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    _check_fit(weights, get_peft_model_state_dict(model, save_embedding_layers=False))
    set_peft_model_state_dict(model, weights)


def _targets(base: Policy, names: list[str]) -> str | list[str]:
    """For PEFT, which passes over a name that matches nothing, and would also adapt a vision tower."""
    inside = re.escape(_language_part(base))
    if names in ([], ["all-linear"]):
        return rf"{inside}\..*_proj" if base.vision else "all-linear"
    layers = []
    for path, module in language_model(base.model).named_modules(prefix=_language_part(base)):
        if isinstance(module, torch.nn.Linear | Conv1D):
            layers.append(path)
    for name in names:
        if not any(path.endswith(f".{name}") for path in layers):
            known = dict.fromkeys(path.rpartition(".")[2] for path in layers)
            raise InputError(f"lora.target_modules: no linear layer in the blocks is {name!r}. {suggest(name, known)}")
    return rf"{inside}\.(.*\.)?({'|'.join(map(re.escape, names))})" if base.vision else names


def _adapter_file(source: str | Path) -> str:
    if not Path(source).is_dir():
        with suppress(RemoteEntryNotFoundError):
            return hf_hub_download(str(source), SAFETENSORS_WEIGHTS_NAME)
    elif Path(source, SAFETENSORS_WEIGHTS_NAME).is_file():
        return str(Path(source, SAFETENSORS_WEIGHTS_NAME))
    raise InputError(
        f"adapter: {source} has no {SAFETENSORS_WEIGHTS_NAME}. The older adapter_model.bin is a pickle, which can run "
        "code, so it is never loaded. If you trust it, load it with PEFT and call save_pretrained."
    )


def _language_part(base: Policy) -> str:
    inner = language_model(base.model)
    return next(name for name, module in base.model.named_modules() if module is inner)


def _why_unusable(config: PeftConfig) -> str | None:
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        return "it acts on the prompt's tokens and not only on the model's layers"
    if getattr(config, "bias", "none") != "none":
        return "it trains the base model's own biases"
    if getattr(config, "init_lora_weights", True) not in INITS_THAT_KEEP_THE_BASE:
        return f"{config.init_lora_weights} rewrites the base weights; save it as plain LoRA with PEFT first"
    return None


def _without_copies_of_the_base(weights: dict[str, Tensor], base: Policy) -> dict[str, Tensor]:
    """PEFT saves a frozen embedding beside an adapter on it. Loading that would write to shared weights."""
    frozen = base.model.state_dict()

    def is_copy(name: str, tensor: Tensor) -> bool:
        own = frozen.get(name.removeprefix("base_model.model.").replace(".base_layer", ""))
        return own is not None and ".base_layer" in name and torch.equal(own, tensor.to(own))

    return {name: tensor for name, tensor in weights.items() if not is_copy(name, tensor)}


def _check_fit(given: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    unknown = sorted(given.keys() - expected.keys())
    if unknown:
        raise ValueError(f"{len(unknown)} of its weights have no place there, such as {unknown[0]}")
    for name, tensor in expected.items():
        if name not in given:
            raise ValueError(f"it lacks {name}")
        if given[name].shape != tensor.shape:
            raise ValueError(f"{name} has shape {list(given[name].shape)}, not {list(tensor.shape)}")


def _over_the_same_weights(model: Any) -> Any:
    frozen = (tensor for tensor in chain(model.parameters(), model.buffers()) if not tensor.requires_grad)
    return deepcopy(model, {id(tensor): tensor for tensor in frozen})


def _adapted(base: Policy, config: PeftConfig) -> Policy:
    config.base_model_name_or_path = base.model.name_or_path
    model = get_peft_model(_over_the_same_weights(base.model), config).eval()
    for module in model.modules():
        if type(module) is lora.Linear:
            module.__class__ = _LeanLoraLinear
    return replace(base, model=model)


class _LeanLoraLinear(lora.Linear):
    """For the architectures that have no lean layer."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_plain_lora(self):
            return super().forward(x, *args, **kwargs)
        return projection(x.dtype, self)(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def is_same_model(first: str, second: str) -> bool:
    """Whether two names mean one base model. An adapter fits any model of the right shape, and is nonsense on another.

    Goes by their weights' files if this machine has both, and otherwise by name, whoever's copy it is.
    """
    if first == second:
        return True
    ours, theirs = _local_weight_files(first), _local_weight_files(second)
    are_comparable = ours and len(ours) == len(theirs)
    if are_comparable and all(filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)):
        return True
    both_folders = Path(first).is_dir() and Path(second).is_dir()
    return not both_folders and _plain_name(first) == _plain_name(second)


def _local_weight_files(name: str) -> list[Path]:
    if Path(name).is_dir():
        return sorted(Path(name).glob("*.safetensors"))
    cached = try_to_load_from_cache(name, "config.json") if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) else None
    return _local_weight_files(str(Path(cached).parent)) if isinstance(cached, str) else []


def _plain_name(name: str) -> str:
    parts = PureWindowsPath(name).parts  # which splits at both kinds of slash
    in_hub_cache = [part.rpartition("--")[2] for part in parts if part.startswith("models--")]
    return _QUANTISED.sub("", (in_hub_cache or parts)[-1].casefold())
