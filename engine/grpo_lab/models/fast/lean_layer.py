"""A Llama-style decoder layer over packed tokens, in about a third of transformers' operations.

It reads the layer's own modules. Without a packed layout the layer runs as transformers wrote it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from grpo_lab.models.fast.compiling import fused
from grpo_lab.models.fast.projection import Projection, projection

LEAN_TYPES = ("llama", "qwen2", "qwen3", "mistral", "smollm3", "qwen3_vl_text", "qwen2_5_vl_text")

_fixed_parts: ContextVar[dict[nn.Module, "_Parts"] | None] = ContextVar("fixed", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """While nothing trains, each layer's parts are put together once."""
    token = _fixed_parts.set({})
    try:
        with torch.no_grad():
            yield
    finally:
        _fixed_parts.reset(token)


def use_lean_layers(backbone: Any) -> None:
    if backbone.config.model_type in LEAN_TYPES:
        for layer in backbone.layers:
            if not isinstance(layer, _LeanLayer):
                layer.__class__ = _lean(layer.__class__)


@cache
def _lean(stock: Any) -> type:
    return type(stock.__name__, (_LeanLayer, stock), {})  # FSDP and PEFT find layers by their class's name


class _LeanLayer(nn.Module):
    def forward(self: Any, hidden_states: Tensor, *args: Any, packed_layout: Any = None, **kwargs: Any) -> Tensor:
        if packed_layout is None:
            return super().forward(hidden_states, *args, **kwargs)
        fixed = _fixed_parts.get()
        if fixed is None:
            fixed = {}
        parts = fixed[self] = fixed.get(self) or _parts_of(self, hidden_states.dtype)
        hidden = hidden_states[0]  # [tokens, hidden]
        query, key, value = _before_attention(hidden, parts, *kwargs["position_embeddings"])
        attended = packed_layout.attend(self.self_attn.layer_idx, query, key, value, parts.dim**-0.5)
        return _after_attention(hidden, parts, attended)


class _Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class _Parts(NamedTuple):
    norms: list[_Norm]  # before attention, before the MLP, and any for queries and keys
    qkv: Projection
    output: Projection
    gate_and_up: Projection
    down: Projection
    activation: Callable[[Tensor], Tensor]
    queries_per_kv_head: int
    dim: int
    has_rope: bool


def _parts_of(layer: Any, dtype: torch.dtype) -> _Parts:
    attention, mlp = layer.self_attn, layer.mlp
    on_heads = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *on_heads]
    return _Parts(
        [_Norm(norm.weight, norm.variance_epsilon) for norm in norms],
        projection(dtype, attention.q_proj, attention.k_proj, attention.v_proj),
        projection(dtype, attention.o_proj),
        projection(dtype, mlp.gate_proj, mlp.up_proj),
        projection(dtype, mlp.down_proj),
        mlp.act_fn.forward,
        attention.num_key_value_groups,
        attention.head_dim,
        bool(getattr(attention, "use_rope", True)),
    )


@fused
def _before_attention(hidden: Tensor, parts: _Parts, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """cos and sin are [1, tokens, dim]."""
    heads = parts.qkv(parts.norms[0](hidden)).view(hidden.shape[0], -1, parts.dim)
    kv_heads = heads.shape[1] // (parts.queries_per_kv_head + 2)
    sizes = [parts.queries_per_kv_head * kv_heads, kv_heads]
    query_key, value = heads.split_with_sizes([sum(sizes), kv_heads], dim=1)
    if len(parts.norms) > 2:
        query, key = query_key.split_with_sizes(sizes, dim=1)
        query_key = torch.cat([parts.norms[2](query), parts.norms[3](key)], dim=1)
    if parts.has_rope:
        first, second = query_key.chunk(2, dim=2)
        query_key = torch.addcmul(
            query_key * cos.transpose(0, 1), torch.cat([-second, first], dim=2), sin.transpose(0, 1)
        )
    query, key = query_key.split_with_sizes(sizes, dim=1)
    return query.view(hidden.shape[0], kv_heads, -1, parts.dim), key, value


@fused
def _after_attention(hidden: Tensor, parts: _Parts, attended: Tensor) -> Tensor:
    hidden = hidden + parts.output(attended.flatten(1))
    gate, up = parts.gate_and_up(parts.norms[1](hidden)).chunk(2, dim=1)
    return (hidden + parts.down(parts.activation(gate) * up))[None]
