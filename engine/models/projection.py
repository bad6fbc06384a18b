"""Linear layers that share an input, with their LoRA updates, as three products in all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from engine.models.frozen import frozen_product, is_frozen

Projection = Callable[[Tensor], Tensor]

_held: ContextVar[dict[tuple[nn.Module, ...], Projection] | None] = ContextVar("held", default=None)


@contextmanager
def weights_held_still() -> Iterator[None]:
    """While nothing trains, each projection is put together once."""
    token = _held.set({})
    try:
        with torch.no_grad():
            yield
    finally:
        _held.reset(token)


def projection(*modules: nn.Module) -> Projection:
    """From [tokens, inputs] to the modules' outputs side by side."""
    held = _held.get()
    if held is None:
        return _assemble(modules)
    if modules not in held:
        held[modules] = _assemble(modules)
    return held[modules]


def _assemble(modules: tuple[Any, ...]) -> Projection:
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
    exact = (torch.cat(downs).T, torch.block_diag(*ups).T) if len(ups) > 1 else (downs[0].T, ups[0].T)

    @cache
    def factors(dtype: torch.dtype) -> list[Tensor]:
        return [factor.to(dtype) for factor in exact]  # PEFT casts the activations, which are larger

    def project(x: Tensor) -> Tensor:
        down, up = factors(x.dtype)
        return base(x).addmm_(x @ down, up)

    return project


def _side_by_side(modules: list[nn.Module]) -> Projection:
    # Always a new tensor: bitsandbytes returns a view that cannot be added to in place.
    return lambda x: torch.cat([module(x) for module in modules], dim=1)


def is_plain_lora(module: nn.Module) -> bool:
    """Others, such as DoRA, run through PEFT's own forward."""
    if not isinstance(module, lora.LoraLayer) or not module.lora_A or module.lora_variant:
        return False
    return not (module.disable_adapters or module.merged or any(module.lora_bias.values()))
