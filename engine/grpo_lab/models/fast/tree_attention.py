"""The shared-prefix forward: attention over a prefix tree, block by block.

A block is a run of nodes in depth-first order. All that it can see is itself and the ancestors of its
first node, so the cost follows the rows' length and not the tree's size, as one dense mask's would.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lab.models.fast.attention import run_backbone, text_inputs
from grpo_lab.models.fast.block_attention import Block, attend_in_blocks
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree
from grpo_lab.models.policy import Policy

CPU_BLOCK = 128
GPU_BLOCK = 1024  # a GPU pays more for each launch than for masked-out work
MOST_BLOCKS_SPANNED = 4  # by a block that has known nodes among its own
KeyValueSink = Callable[[Tensor, Tensor], None]


class Known(NamedTuple):
    """Nodes that need not go through the model, as their keys and values are at `places` in `states`."""

    nodes: Ints
    states: Tensor  # [layers, keys and values, kv heads, tokens, dim]
    places: Ints

    def others(self, tree: PrefixTree) -> Ints:
        return np.delete(np.arange(len(tree.tokens)), self.nodes)

    def among_others(self, nodes: Ints) -> Ints:
        return nodes - np.searchsorted(self.nodes, nodes)


def tree_forward(
    policy: Policy, tree: PrefixTree, keep: KeyValueSink | None = None, known: Known | None = None
) -> Tensor:
    """Hidden states [nodes that are not known, hidden]. `keep` gets each layer's keys and values of all nodes."""
    model, nodes = policy.transformer, known.others(tree) if known else np.arange(len(tree.tokens))
    if policy.vision:
        inputs = policy.vision.inputs(model.get_input_embeddings(), tree, nodes)
    else:
        inputs = text_inputs(
            *(torch.from_numpy(each[nodes]).to(model.device) for each in (tree.tokens, tree.positions))
        )
    return run_backbone(model, inputs, _TreeLayout(tree, nodes, model.device, keep, known))


def _blocks(nodes: Ints, size: int) -> Iterator[Ints]:
    while len(nodes):
        count = int(np.searchsorted(nodes[:size], nodes[0] + MOST_BLOCKS_SPANNED * size))
        yield nodes[:count]
        nodes = nodes[count:]


class _TreeLayout:
    def __init__(
        self, tree: PrefixTree, nodes: Ints, device: torch.device, keep: KeyValueSink | None, known: Known | None
    ) -> None:
        self.tree, self.nodes, self.keep, self.known = tree, nodes, keep, known
        self.blocks: list[Block] = []
        if known:
            self.known_layers = known.states.unbind()  # the gradient of each index would be as large as them all
            self.known_places = torch.from_numpy(known.places).to(device)
            self.tree_order = torch.from_numpy(np.argsort(np.concatenate([known.nodes, nodes]))).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        own_keys = key
        if self.known:
            key, value = (
                torch.cat([old.index_select(1, self.known_places), new], dim=1).index_select(1, self.tree_order)
                for old, new in zip(self.known_layers[layer], (key, value), strict=True)
            )
        if self.keep:
            self.keep(key, value)
        self.blocks = self.blocks or list(self._plan_blocks(query))
        output = attend_in_blocks(query.transpose(0, 1).flatten(1, 2), key, value, self.blocks, scale, own_keys)
        return output.unflatten(1, (len(query), -1)).transpose(0, 1)

    def _plan_blocks(self, query: Tensor) -> Iterator[Block]:
        per_head, first = query.shape[2], 0
        for nodes in _blocks(self.nodes, CPU_BLOCK if query.is_cpu else GPU_BLOCK):
            keys = np.concatenate([self.tree.ancestors(nodes[0]), np.arange(nodes[0], nodes[-1] + 1)])
            seeing, seen, ends = (
                torch.from_numpy(each).to(query.device) for each in (nodes, keys, self.tree.ends[keys])
            )
            seeing = seeing.repeat_interleave(per_head)[:, None]
            bias = torch.where((seen <= seeing) & (seeing < ends), 0.0, -torch.inf).to(query.dtype)
            yield Block(slice(first, first + len(bias)), seen, bias)
            first += len(bias)
