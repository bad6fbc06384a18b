"""Linear layers that share an input, with their LoRA updates, as three matrix products in all.

Frozen weights are stacked once, and on a CPU also packed for oneDNN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.weak import WeakTensorKeyDictionary

from grpo_lab.models.devices import total_memory

PACKED_MEMORY_SHARE = 0.1  # and as much again for the backward pass
USUAL_ROWS = 16  # a hint for oneDNN's layout

_prepared = WeakTensorKeyDictionary()  # by the first layer's weight, then by the number of layers
Projection = Callable[[Tensor], Tensor]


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


def is_plain_lora(module: nn.Module) -> bool:
    """Others, such as DoRA, run through PEFT's own forward."""
    if not isinstance(module, lora.LoraLayer) or not module.lora_A or module.lora_variant:
        return False
    return not (module.disable_adapters or module.merged or any(module.lora_bias.values()))


def is_frozen(module: nn.Module) -> bool:
    return type(module) is nn.Linear and not module.weight.requires_grad and not module._forward_pre_hooks


def _side_by_side(modules: list[nn.Module]) -> Projection:
    # Always a new tensor: bitsandbytes returns a view that cannot be added to in place.
    return lambda x: torch.cat([module(x) for module in modules], dim=1)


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


def frozen_product(linears: Sequence[Any]) -> "_Stacked | _Packed":
    """Their outputs side by side, from one product."""
    by_count = _prepared.setdefault(linears[0].weight, {})
    if len(linears) not in by_count:
        by_count[len(linears)] = _Packed(linears) if _should_pack(linears) else _Stacked(linears)
    return by_count[len(linears)]


def _should_pack(linears: Sequence[Any]) -> bool:
    weight = linears[0].weight
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    # ONEDNN_MAX_CPU_ISA can deny oneDNN what the CPU has.
    has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    suits = {torch.float32: torch.cpu._is_avx2_supported(), torch.bfloat16: has_bf16}
    packed = 0
    for by_count in list(_prepared.values()):
        packed += sum(each.nbytes for each in list(by_count.values()) if isinstance(each, _Packed))
    needed = sum(each.weight.nbytes for each in linears)
    return suits.get(weight.dtype, False) and packed + needed <= PACKED_MEMORY_SHARE * total_memory(weight.device)


def _stack(linears: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    weight = torch.cat([each.weight for each in linears]) if len(linears) > 1 else linears[0].weight.detach()
    return weight, None if linears[0].bias is None else torch.cat([each.bias for each in linears])


class _Stacked:
    def __init__(self, linears: Sequence[Any]) -> None:
        self.weight, self.bias = _stack(linears)
        for each, part in zip(linears, self.weight.split([each.out_features for each in linears]), strict=True):
            each.weight.data = part  # the same values, so that they are held once

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _Packed:
    """In oneDNN's own layout. It otherwise rearranges them for every product, which is half of a decoding step."""

    def __init__(self, linears: Sequence[Any]) -> None:
        weight, self.bias = _stack(linears)
        self.weight, self.nbytes = _pack(weight), weight.nbytes

    @cached_property
    def transposed(self) -> Tensor:
        return _pack(self.weight.to_dense().T.contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.grpo_lab.multiply(x, self.weight, self.bias)
        return _PackedProduct.apply(x, self) if x.requires_grad else _multiply(x, self.weight, self.bias)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: _Packed) -> Tensor:
        ctx.packed = packed
        return _multiply(x, packed.weight, packed.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiply(gradient, ctx.packed.transposed, None), None


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)


def _multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


# The compiler takes oneDNN's own operation only with constant weights, and so once for each layer.
torch.library.define("grpo_lab::multiply", "(Tensor x, Tensor packed, Tensor? bias) -> Tensor")
torch.library.impl("grpo_lab::multiply", "default", _multiply)
torch.library.register_fake("grpo_lab::multiply", lambda x, packed, _: x.new_empty(x.shape[0], packed.shape[0]))
