"""A Llama-style decoder layer over packed tokens, in about a third of transformers' operations.

It reads the layer's own modules. Without a packed layout the layer runs as transformers wrote it.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from engine.models.compiling import fused
from engine.models.projection import projection

LEAN_TYPES = ("llama", "qwen2", "qwen3", "mistral", "smollm3", "qwen3_vl_text", "qwen2_5_vl_text")


def use_lean_layers(backbone: Any) -> None:
    if backbone.config.model_type in LEAN_TYPES:
        for layer in backbone.layers:
            if not isinstance(layer, _LeanLayer):
                layer.__class__ = _lean(type(layer))


@cache
def _lean(stock: Any) -> type:
    return type(stock.__name__, (_LeanLayer, stock), {})  # FSDP and PEFT find layers by their class's name


class _LeanLayer(nn.Module):
    def forward(self: Any, hidden_states: Tensor, *args: Any, packed_layout: Any = None, **kwargs: Any) -> Tensor:
        if packed_layout is None:
            return super().forward(hidden_states, *args, **kwargs)
        attention, mlp, hidden = self.self_attn, self.mlp, hidden_states[0]  # [tokens, hidden]
        per_head, dim = attention.num_key_value_groups, attention.head_dim

        heads = projection(attention.q_proj, attention.k_proj, attention.v_proj)(_norm(self.input_layernorm, hidden))
        heads = heads.view(len(hidden), -1, dim)
        kv_heads = heads.shape[1] // (per_head + 2)
        turning, value = heads.split([heads.shape[1] - kv_heads, kv_heads], dim=1)
        sizes = [per_head * kv_heads, kv_heads]
        if hasattr(attention, "q_norm"):
            query, key = turning.split(sizes, dim=1)
            turning = torch.cat([_norm(attention.q_norm, query), _norm(attention.k_norm, key)], dim=1)
        if getattr(attention, "use_rope", True):
            turning = _rotate(turning, *kwargs["position_embeddings"])
        query, key = turning.split(sizes, dim=1)

        mixed = packed_layout.attend(attention.layer_idx, query.unflatten(1, (kv_heads, -1)), key, value, dim**-0.5)
        hidden = hidden + projection(attention.o_proj)(mixed.flatten(1))
        both = projection(mlp.gate_proj, mlp.up_proj)(_norm(self.post_attention_layernorm, hidden))
        return (hidden + projection(mlp.down_proj)(_gate(mlp.act_fn, both)))[None]


def _norm(module: Any, x: Tensor) -> Tensor:
    return _rms_norm(x, module.weight, module.variance_epsilon)


@fused
def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm(x, weight.shape, weight, epsilon)


@fused
def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads [tokens, heads, dim]; cos and sin [1, tokens, dim]."""
    first, second = heads.chunk(2, dim=2)
    return torch.addcmul(heads * cos.transpose(0, 1), torch.cat([-second, first], dim=2), sin.transpose(0, 1))


@fused
def _gate(activation: nn.Module, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return activation(gate) * up
