"""The shared-prefix forward: attention over a prefix tree, block by block.

A block is a run of nodes in depth-first order. All that it can see is itself and the ancestors of its
first node, so the cost follows the rows' length and not the tree's size, as one dense mask's would.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.models.attention import run_backbone, text_inputs
from engine.models.policy import Policy
from engine.models.prefix_tree import Ints, PrefixTree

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
        self.keep, self.known = keep, known
        self.visible: list[Tensor] = []  # for each block, [queries, keys]
        self.biases: list[Tensor] = []
        block_keys = []
        for queries in _blocks(nodes, CPU_BLOCK if device.type == "cpu" else GPU_BLOCK):
            keys = np.concatenate([tree.ancestors(queries[0]), np.arange(queries[0], queries[-1] + 1)])
            visible = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
            self.visible.append(torch.from_numpy(visible).to(device))
            block_keys.append(keys)
        self.key_counts = [len(keys) for keys in block_keys]
        self.key_nodes = torch.from_numpy(np.concatenate(block_keys)).to(device)
        if known:
            self.known_places = torch.from_numpy(known.places).to(device)
            self.tree_order = torch.from_numpy(np.argsort(np.concatenate([known.nodes, nodes]))).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.known:
            key, value = (
                torch.cat([old.index_select(1, self.known_places), new], dim=1).index_select(1, self.tree_order)
                for old, new in zip(self.known.states[layer], (key, value), strict=True)
            )
        if self.keep:
            self.keep(key, value)
        per_head = query.shape[2]
        if not self.biases:
            # Made once: given booleans, every layer would make and keep its own copy.
            self.biases = [
                torch.where(visible, 0.0, -torch.inf).to(query.dtype).repeat_interleave(per_head, dim=0)
                for visible in self.visible
            ]
        # One gather for all blocks, as the gradient of each gather is as large as the whole tree.
        keys, values = (
            tensor.index_select(1, self.key_nodes)[None].split(self.key_counts, dim=2) for tensor in (key, value)
        )
        queries = query.flatten(1, 2)[None].split([len(bias) for bias in self.biases], dim=2)
        outputs = [
            scaled_dot_product_attention(*block, scale=scale)
            for block in zip(queries, keys, values, self.biases, strict=True)
        ]
        return torch.cat(outputs, dim=2)[0].unflatten(1, (-1, per_head))
