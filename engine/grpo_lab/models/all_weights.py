"""Training all of a model's weights: an fp32 master, and a working copy in the run's precision.

In bf16 most of an update at a usual rate would round away. The working copy does all the computing, and hands
each gradient to the master, which is what the optimiser changes and checkpoints hold.
"""

from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from torch.distributed.tensor import DTensor

from grpo_lab.models.adapters import save_adapter
from grpo_lab.models.devices import DTYPES
from grpo_lab.models.fast.attention import language_model
from grpo_lab.models.loading import load_base
from grpo_lab.models.policy import Policy


def load_like(base: Policy, source: str, precision: str | None = None) -> Policy:
    """Another whole model of the base's shape, on its device and with its template."""
    precision = precision or next(name for name, dtype in DTYPES.items() if dtype == base.model.dtype)
    revision = base.revision if source == base.model.name_or_path else None
    loaded = load_base(source, base.device.type, precision, revision=revision)
    # A vision tower is never trained, so the base's serves it, with the features that it already has.
    return replace(loaded, encoder=base.encoder, vision=base.vision)


def with_all_weights(base: Policy, source: str, adapter: str | None = None, sharded: bool = False) -> Policy:
    """A trainable copy of `source`, with any adapter merged into it. A master to be sharded gets no gradients yet."""
    policy = load_like(base, source, "fp32")
    master = PeftModel.from_pretrained(policy.model, adapter).merge_and_unload() if adapter else policy.model
    is_its_own_copy = base.model.dtype == torch.float32 and not sharded
    policy = replace(policy if is_its_own_copy else load_like(base, source), master=master)
    for model in (policy.model, master):
        for weight in chain(language_model(model).parameters(), model.get_output_embeddings().parameters()):
            weight.requires_grad_(True)
    if not sharded:
        for working, master_weight in weight_pairs(policy):
            working.register_post_accumulate_grad_hook(partial(_move_gradient, master_weight))
    refresh_working_copy(policy)
    return policy


@torch.no_grad()
def refresh_working_copy(policy: Policy) -> None:
    for working, master_weight in weight_pairs(policy):
        own = master_weight.to(working.dtype) if isinstance(master_weight, DTensor) else master_weight  # less to gather
        working.copy_(own.full_tensor() if isinstance(own, DTensor) else own)


def save_weights(policy: Policy, folder: Path, gathered: dict[str, Tensor] | None = None) -> None:
    """What was trained: the adapter, or a whole model that loads by itself. `gathered` is a sharded master's."""
    if policy.master:
        policy.master.save_pretrained(folder, state_dict=gathered)
        policy.encoder.save(folder)
    else:
        save_adapter(policy.model, folder)


def weight_pairs(policy: Policy) -> list[tuple[Tensor, Tensor]]:
    """Each trained weight of the working copy, with the master's."""
    if policy.master is None or policy.master is policy.model:
        return []
    pairs = zip(policy.model.parameters(), policy.master.parameters(), strict=True)
    return [(working, master_weight) for working, master_weight in pairs if master_weight.requires_grad]


def _move_gradient(master_weight: Tensor, working: Tensor) -> None:
    assert working.grad is not None
    master_weight.grad = working.grad.float() if master_weight.grad is None else master_weight.grad.add_(working.grad)
    working.grad = None
