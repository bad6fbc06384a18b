"""The fast path's way into a transformers model: the model's own layers, with our attention between them."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

IMPLEMENTATION = "shared_prefix"
# Plain causal attention and a plain output head. A test compares each with the libraries' own path.
MODEL_TYPES = ("llama", "qwen2", "qwen3", "gpt2", "mistral", "smollm3", "olmo2")
TEXT_TYPES_OF_VISION_MODELS = ("qwen3_vl_text", "qwen2_5_vl_text")

_sdpa = AttentionInterface()["sdpa"]


class Layout(Protocol):
    """Says which keys each packed token attends to."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query [tokens, kv heads, queries per kv head, dim], key and value [tokens, kv heads, dim].

        Returns query's shape.
        """


def why_not_fast(config: PreTrainedConfig) -> str | None:
    if config.model_type not in MODEL_TYPES + TEXT_TYPES_OF_VISION_MODELS:
        return f"the {config.model_type} architecture is not among those checked against the plain path"
    layer_types = getattr(config, "layer_types", None)
    has_window = set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None)
    if has_window:
        return "the model attends through a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "the model's position encoding changes with the batch's length"
    return None


def language_model(model: PreTrainedModel) -> torch.nn.Module:
    """Without the output head, and without any vision tower."""
    inner = model.base_model
    return getattr(inner, "text_model", None) or getattr(inner, "language_model", inner)


def text_inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    return {"input_ids": tokens[None], "position_ids": positions[None]}


def run_backbone(model: PreTrainedModel, inputs: dict[str, Any], layout: Layout) -> Tensor:
    """Final hidden states [tokens, hidden] of packed tokens."""
    return language_model(model)(
        **inputs,
        attention_mask=torch.empty(1, 1, 0, 0),  # given a 4-D mask, transformers builds none of its own
        use_cache=False,
        packed_layout=layout,
    ).last_hidden_state[0]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed_layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if packed_layout is None:
        return _sdpa(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = packed_layout.attend(
        module.layer_idx, query.unflatten(1, (key.shape[1], -1)), key, value, kwargs["scaling"]
    )
    return output.flatten(1, 2)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
