"""Linear layers that share an input, with their LoRA updates, as three products in all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from engine.models.frozen import frozen_product, is_frozen

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Adapted:
    base: Projection
    down: Tensor  # [inputs, rank]
    up: Tensor  # [rank, outputs]

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.compiler.is_compiling():  # as sums, these small products join the loops around them
            hidden = (x[:, None].float() * self.down.T).sum(dim=2)
            return (self.base(x) + (hidden[:, :, None] * self.up).sum(dim=1)).to(x.dtype)
        return self.base(x).addmm_(x @ self.down, self.up)


def projection(dtype: torch.dtype, *modules: Any) -> Projection:
    """From [tokens, inputs] to the modules' outputs side by side."""
    adapted = [is_plain_lora(module) for module in modules]
    bases = [module.base_layer if is_lora else module for module, is_lora in zip(modules, adapted, strict=True)]
    base = frozen_product(bases) if all(map(is_frozen, bases)) else _side_by_side(bases)
    if not any(adapted):
        return base
    downs, ups = [], []
    for module, is_lora in zip(modules, adapted, strict=True):
        if is_lora:
            (name,) = module.active_adapters
            downs.append(module.lora_A[name].weight)
            ups.append(module.lora_B[name].weight * module.scaling[name])
        else:
            ups.append(module.weight.new_zeros(module.out_features, 0, dtype=torch.float32))
    down, up = (torch.cat(downs), torch.block_diag(*ups)) if len(ups) > 1 else (downs[0], ups[0])
    return _Adapted(base, down.to(dtype).T, up.to(dtype).T.contiguous())  # PEFT casts the larger activations


def _side_by_side(modules: list[nn.Module]) -> Projection:
    # Always a new tensor: bitsandbytes returns a view that cannot be added to in place.
    return lambda x: torch.cat([module(x) for module in modules], dim=1)


def is_plain_lora(module: nn.Module) -> bool:
    """Others, such as DoRA, run through PEFT's own forward."""
    if not isinstance(module, lora.LoraLayer) or not module.lora_A or module.lora_variant:
        return False
    return not (module.disable_adapters or module.merged or any(module.lora_bias.values()))
