"""The shared-prefix forward: attention over a prefix tree, block by block.

A block is a run of nodes in depth-first order. All that it can see is itself and the ancestors of its
first node, so the cost follows the rows' length and not the tree's size, as one dense mask's would.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from engine.models.attention import run_backbone
from engine.models.prefix_tree import PrefixTree

CPU_BLOCK = 128
GPU_BLOCK = 1024  # a GPU pays more for each launch than for masked-out work
KeyValueSink = Callable[[Tensor, Tensor], None]


def tree_forward(model: PreTrainedModel, tree: PrefixTree, keep: KeyValueSink | None = None) -> Tensor:
    """Hidden states [nodes, hidden]. `keep` gets each layer's keys and values in turn."""
    tokens, positions = (torch.from_numpy(array).to(model.device) for array in (tree.tokens, tree.positions))
    return run_backbone(model, tokens, positions, _TreeLayout(tree, model.device, keep))


class _TreeLayout:
    def __init__(self, tree: PrefixTree, device: torch.device, keep: KeyValueSink | None) -> None:
        self.keep = keep
        self.block = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
        self.visible: list[Tensor] = []  # for each block, [queries, keys]
        self.biases: list[Tensor] = []
        block_keys = []
        for start in range(0, len(tree.tokens), self.block):
            queries = np.arange(start, min(start + self.block, len(tree.tokens)))
            keys = np.concatenate([tree.ancestors(start), queries])
            visible = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
            self.visible.append(torch.from_numpy(visible).to(device))
            block_keys.append(keys)
        self.key_counts = [len(keys) for keys in block_keys]
        self.key_nodes = torch.from_numpy(np.concatenate(block_keys)).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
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
        queries = query.flatten(1, 2)[None].split(self.block * per_head, dim=2)
        outputs = [
            scaled_dot_product_attention(*block, scale=scale)
            for block in zip(queries, keys, values, self.biases, strict=True)
        ]
        return torch.cat(outputs, dim=2)[0].unflatten(1, (-1, per_head))
