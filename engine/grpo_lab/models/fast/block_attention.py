"""Attention in blocks of queries, each over its own choice of keys.

Tensors are [kv heads, tokens, dim], where a query token has a row for each query head of its kv head.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

COARSEST_SCORE = 0.25  # the gap between bf16's numbers at 32


class Block(NamedTuple):
    rows: slice  # of the queries
    keys: Tensor  # [keys], each a token's place
    bias: Tensor  # [rows, keys]: 0 where a row sees a key, else -inf


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float, own_keys: Tensor
) -> Tensor:
    """`own_keys` has the key of each query token."""
    if query.is_cpu:
        return _ByProducts.apply(query, key, value, _Scorer(query, own_keys, scale), blocks)
    return attend_by_fused_kernel(query, key, value, blocks, scale)


def attend_by_fused_kernel(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    # One gather for all blocks, as the gradient of each gather is as large as the whole tree.
    places, counts = torch.cat([block.keys for block in blocks]), [len(block.keys) for block in blocks]
    keys, values = (tensor.index_select(1, places)[None].split(counts, dim=2) for tensor in (key, value))
    queries = query[None].split([len(block.bias) for block in blocks], dim=2)
    outputs = [
        scaled_dot_product_attention(*tensors, scale=scale)
        for tensors in zip(queries, keys, values, [block.bias for block in blocks], strict=True)
    ]
    return torch.cat(outputs, dim=2)[0]


class _Scorer:
    """A product is summed in fp32 but comes out in bf16, which is too coarse for Qwen2's scores in the thousands.

    Softmax ignores a constant, so such scores are made relative to each query's score with its own key.
    """

    @torch.no_grad()
    def __init__(self, query: Tensor, own_keys: Tensor, scale: float) -> None:
        own = (query.unflatten(1, (own_keys.shape[1], -1)) * own_keys[:, :, None]).sum(dim=3).flatten(1) * scale
        is_coarse = float(own.abs().max()) * torch.finfo(own.dtype).eps > COARSEST_SCORE
        self.offsets, self.scale = own[:, :, None] if is_coarse else None, scale

    def weights(self, queries: Tensor, keys: Tensor, block: Block) -> Tensor:
        if self.offsets is None:
            return torch.baddbmm(block.bias, queries, keys.mT, alpha=self.scale).softmax(dim=2)
        return (block.bias - self.offsets[:, block.rows]).baddbmm_(queries, keys.mT, alpha=self.scale).softmax(dim=2)


class _ByProducts(torch.autograd.Function):
    """On a CPU, PyTorch's fused kernel runs bf16 at fp32's speed: plain products take a third of its time.

    Like that kernel, this keeps no scores for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scorer: _Scorer, blocks: Sequence[Block]
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scorer, ctx.blocks = scorer, blocks
        outputs = []
        for block in blocks:
            weights = scorer.weights(query[:, block.rows], key.index_select(1, block.keys), block)
            outputs.append(weights @ value.index_select(1, block.keys))
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value = ctx.saved_tensors
        for_query, for_key, for_value = [], torch.zeros(key.shape), torch.zeros(value.shape)
        for block in ctx.blocks:
            queries, for_output = (tensor[:, block.rows].contiguous() for tensor in (query, gradient))
            keys, values = (tensor.index_select(1, block.keys) for tensor in (key, value))
            weights = ctx.scorer.weights(queries, keys, block)
            for_scores = torch._softmax_backward_data(for_output @ values.mT, weights, 2, weights.dtype)
            for_query.append(for_scores @ keys)
            for_key.index_add_(1, block.keys, (for_scores.mT @ queries).float())
            for_value.index_add_(1, block.keys, (weights.mT @ for_output).float())
        return torch.cat(for_query, dim=1) * ctx.scorer.scale, for_key * ctx.scorer.scale, for_value, None, None
