"""The shared-prefix forward: attention over a prefix tree, block by block.

A block is a run of nodes in depth-first order. All that it can see is itself and the ancestors of its
first node, so the cost follows the rows' length and not the tree's size, as one dense mask's would.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from grpo_lab.models.fast.attention import run_backbone, text_inputs
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree
from grpo_lab.models.policy import Policy

COARSEST_SCORE = 0.25  # the gap between bf16's numbers at 32
CPU_BLOCK = 128
GPU_BLOCK = 1024  # a GPU pays more for each launch than for masked-out work
MAX_BLOCKS_SPANNED = 4  # by a block that has cached nodes among its own
KeyValueSink = Callable[[Tensor, Tensor], None]


class Block(NamedTuple):
    rows: slice  # of the queries
    keys: Tensor  # [keys], each a token's index
    bias: Tensor  # [rows, keys]: 0 where a row sees a key, else -inf


class CachedNodes(NamedTuple):
    """Nodes that need not go through the model, as their keys and values are at `indices` in `states`."""

    nodes: Ints
    states: Tensor  # [layers, keys and values, kv heads, tokens, dim]
    indices: Ints

    def uncached(self, tree: PrefixTree) -> Ints:
        return np.delete(np.arange(len(tree.tokens)), self.nodes)

    def index_among_uncached(self, nodes: Ints) -> Ints:
        return nodes - np.searchsorted(self.nodes, nodes)


def tree_forward(
    policy: Policy, tree: PrefixTree, on_layer: KeyValueSink | None = None, cached: CachedNodes | None = None
) -> Tensor:
    """Hidden states [nodes that are not cached, hidden]. `on_layer` gets each layer's keys and values of all nodes."""
    model = policy.transformer
    nodes = cached.uncached(tree) if cached else np.arange(len(tree.tokens))
    if policy.vision:
        inputs = policy.vision.inputs(model.get_input_embeddings(), tree, nodes)
    else:
        tokens = torch.from_numpy(tree.tokens[nodes]).to(model.device)
        positions = torch.from_numpy(tree.positions[nodes]).to(model.device)
        inputs = text_inputs(tokens, positions)
    return run_backbone(model, inputs, _TreeLayout(tree, nodes, model.device, on_layer, cached))


class _TreeLayout:
    def __init__(
        self,
        tree: PrefixTree,
        nodes: Ints,
        device: torch.device,
        on_layer: KeyValueSink | None,
        cached: CachedNodes | None,
    ) -> None:
        self.tree, self.nodes, self.on_layer, self.cached = tree, nodes, on_layer, cached
        self.blocks: list[Block] = []
        if cached:
            self.cached_layers = cached.states.unbind()  # the gradient of each index would be as large as them all
            self.cached_indices = torch.from_numpy(cached.indices).to(device)
            self.tree_order = torch.from_numpy(np.argsort(np.concatenate([cached.nodes, nodes]))).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        own_keys = key
        if self.cached:
            cached_keys, cached_values = self.cached_layers[layer]
            key, value = self._with_cached(cached_keys, key), self._with_cached(cached_values, value)
        if self.on_layer:
            self.on_layer(key, value)
        self.blocks = self.blocks or list(self._plan_blocks(query))
        output = attend_in_blocks(query.transpose(0, 1).flatten(1, 2), key, value, self.blocks, scale, own_keys)
        return output.unflatten(1, (len(query), -1)).transpose(0, 1)

    def _with_cached(self, cached: Tensor, new: Tensor) -> Tensor:
        return torch.cat([cached.index_select(1, self.cached_indices), new], dim=1).index_select(1, self.tree_order)

    def _plan_blocks(self, query: Tensor) -> Iterator[Block]:
        per_head, first = query.shape[2], 0
        for nodes in _blocks(self.nodes, CPU_BLOCK if query.is_cpu else GPU_BLOCK):
            keys = np.concatenate([self.tree.ancestors(nodes[0]), np.arange(nodes[0], nodes[-1] + 1)])
            query_nodes = torch.from_numpy(nodes).to(query.device).repeat_interleave(per_head)[:, None]
            key_nodes = torch.from_numpy(keys).to(query.device)
            ends = torch.from_numpy(self.tree.ends[keys]).to(query.device)
            is_ancestor = (key_nodes <= query_nodes) & (query_nodes < ends)
            bias = torch.where(is_ancestor, 0.0, -torch.inf).to(query.dtype)
            yield Block(slice(first, first + len(bias)), key_nodes, bias)
            first += len(bias)


def _blocks(nodes: Ints, size: int) -> Iterator[Ints]:
    while len(nodes):
        count = int(np.searchsorted(nodes[:size], nodes[0] + MAX_BLOCKS_SPANNED * size))
        yield nodes[:count]
        nodes = nodes[count:]


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float, own_keys: Tensor
) -> Tensor:
    """Each block of queries attends to its own choice of keys. `own_keys` has the key of each query token.

    Tensors are [kv heads, tokens, dim], where a query token has a row for each query head of its kv head.
    """
    if query.is_cpu:
        return _MatmulAttention.apply(query, key, value, _Scorer(query, own_keys, scale), blocks)
    return attend_by_fused_kernel(query, key, value, blocks, scale)


def attend_by_fused_kernel(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    # One gather for all blocks, as the gradient of each gather is as large as the whole tree.
    indices, counts = torch.cat([block.keys for block in blocks]), [len(block.keys) for block in blocks]
    keys, values = (tensor.index_select(1, indices)[None].split(counts, dim=2) for tensor in (key, value))
    queries = query[None].split([len(block.bias) for block in blocks], dim=2)
    outputs = []
    for q, k, v, block in zip(queries, keys, values, blocks, strict=True):
        outputs.append(scaled_dot_product_attention(q, k, v, attn_mask=block.bias, scale=scale))
    return torch.cat(outputs, dim=2)[0]


class _Scorer:
    """A product is summed in fp32 but comes out in bf16, which is too coarse for Qwen2's scores in the thousands.

    Softmax ignores a constant, so such scores are made relative to each query's score with its own key.
    """

    @torch.no_grad()
    def __init__(self, query: Tensor, own_keys: Tensor, scale: float) -> None:
        own = (query.unflatten(1, (own_keys.shape[1], -1)) * own_keys[:, :, None]).sum(dim=3).flatten(1) * scale
        is_coarse = float(own.abs().max()) * torch.finfo(own.dtype).eps > COARSEST_SCORE
        self.offsets = own[:, :, None] if is_coarse else None
        self.scale = scale

    def weights(self, queries: Tensor, keys: Tensor, block: Block) -> Tensor:
        if self.offsets is None:
            return torch.baddbmm(block.bias, queries, keys.mT, alpha=self.scale).softmax(dim=2)
        return (block.bias - self.offsets[:, block.rows]).baddbmm_(queries, keys.mT, alpha=self.scale).softmax(dim=2)


class _MatmulAttention(torch.autograd.Function):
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
        grad_query, grad_key, grad_value = [], torch.zeros(key.shape), torch.zeros(value.shape)
        for block in ctx.blocks:
            queries, grad_output = (tensor[:, block.rows].contiguous() for tensor in (query, gradient))
            keys, values = (tensor.index_select(1, block.keys) for tensor in (key, value))
            weights = ctx.scorer.weights(queries, keys, block)
            grad_scores = torch._softmax_backward_data(grad_output @ values.mT, weights, 2, weights.dtype)
            grad_query.append(grad_scores @ keys)
            grad_key.index_add_(1, block.keys, (grad_scores.mT @ queries).float())
            grad_value.index_add_(1, block.keys, (weights.mT @ grad_output).float())
        return torch.cat(grad_query, dim=1) * ctx.scorer.scale, grad_key * ctx.scorer.scale, grad_value, None, None
