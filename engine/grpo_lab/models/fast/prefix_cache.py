"""Keys and values that one pass through the model leaves for a later one with the same weights.

A turn of a batch of episodes leaves them for the next turn, and sampling for the loss.
"""

from bisect import bisect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grpo_lab.models.devices import total_memory
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree, shared_length
from grpo_lab.models.fast.tree_attention import Known

MEMORY_SHARE = 0.1  # beyond it nothing more is kept, and the next pass runs those tokens again


class PrefixCache:
    """States are [layers, keys and values, kv heads, tokens, dim]."""

    def __init__(self, for_loss: bool = False) -> None:
        """`for_loss` keeps prompts alone, with the graph that made them, which serves one backward pass."""
        self.for_loss = for_loss
        self._states: Tensor | None = None
        self._rows: list[tuple[tuple[int, ...], Ints]] = []  # sorted: tokens, and their places in the states
        self._new_states: list[Tensor] = []
        self._new_rows: list[tuple[tuple[int, ...], Ints]] = []

    def known(self, tree: PrefixTree, needed: Ints) -> Known | None:
        """Never the nodes whose hidden states are `needed`."""
        if self._states is None:
            return None
        places = np.full(len(tree.tokens), -1)
        for row, path in zip(tree.rows, tree.paths, strict=True):
            # Of sorted rows, the one that shares most is a neighbour.
            after = bisect(self._rows, tuple(row), key=lambda entry: entry[0])
            for tokens, kept in self._rows[max(0, after - 1) : after + 1]:
                length = shared_length(np.asarray(row), np.asarray(tokens))
                places[path[:length]] = kept[:length]
        places[needed] = -1
        nodes = np.flatnonzero(places >= 0)
        return Known(nodes, self._states, places[nodes])

    def store(self, states: Tensor) -> int | None:
        """Returns the place of the first of these tokens, or None if there is no room."""
        held = sum(each.nbytes for each in self._new_states)
        if held + states.nbytes > MEMORY_SHARE * total_memory(states.device):
            return None
        self._new_states.append(states)
        return sum(each.shape[3] for each in self._new_states[:-1])

    def remember(self, tokens: Sequence[int], places: Ints) -> None:
        self._new_rows.append((tuple(tokens), places))

    def end_turn(self) -> None:
        self._states = None  # freed before the copy
        self._states = torch.cat(self._new_states, dim=3) if self._new_states else None
        self._rows = sorted(self._new_rows, key=lambda entry: entry[0])
        self._new_states, self._new_rows = [], []
