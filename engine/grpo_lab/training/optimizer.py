"""Making the optimiser that the settings name, as transformers' Trainer would."""

import re
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from grpo_lab.config.sections import Train
from grpo_lab.core.errors import InputError

MUON_MOMENTUM = 0.9
NEVER_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")  # in a weight's name


def make_optimizer(model: nn.Module, train: Train) -> Optimizer:
    if train.optim == "muon":
        return _muon(model, train)
    groups, rate = _by_decay(model, train.weight_decay), train.learning_rate
    if train.optim == "sgd":
        return torch.optim.SGD(groups, rate)
    if train.optim == "adafactor":
        return Adafactor(groups, rate, scale_parameter=False, relative_step=False)
    betas = (train.adam_beta1, train.adam_beta2)
    if train.optim == "adamw_8bit":
        import bitsandbytes

        overrides = bitsandbytes.optim.GlobalOptimManager.get_instance()
        for module in model.modules():
            if isinstance(module, nn.Embedding):  # whose moments are too uneven for 8 bits
                overrides.register_module_override(module, "weight", {"optim_bits": 32})
        return bitsandbytes.optim.AdamW8bit(groups, rate, betas, train.adam_epsilon)
    fused = True if train.optim == "adamw_torch_fused" else None  # False would also turn `foreach` off
    return torch.optim.AdamW(groups, rate, betas, train.adam_epsilon, fused=fused)


def rate_of(optimizer: Optimizer) -> float:
    return optimizer.param_groups[0]["lr"]


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def _by_decay(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norms do not decay. A checkpoint knows a weight by its place in these two groups."""
    decayed, others = [], []
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.LayerNorm) or NEVER_DECAYED.search(name.lower()):
            others.append(weight)
        else:
            decayed.append(weight)
    return [{"params": decayed, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0.0}]


def _muon(model: nn.Module, train: Train) -> Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if any(weight.ndim != 2 for weight in weights):
        raise InputError("optim: muon trains matrices alone, and this run also trains vectors. Choose AdamW.")
    return torch.optim.Muon(
        weights,
        lr=train.learning_rate,
        weight_decay=train.weight_decay,
        momentum=MUON_MOMENTUM,
        adjust_lr_fn="match_rms_adamw",  # so that rates mean about the same for both
    )
