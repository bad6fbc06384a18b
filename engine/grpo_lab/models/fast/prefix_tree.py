"""Token rows packed into a prefix tree, so that the model sees each distinct prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are in depth-first order: node j is an ancestor of node i, or i itself, iff j <= i < ends[j]."""

    tokens: Ints  # [nodes]
    positions: Ints  # [nodes]
    ends: Ints  # [nodes]
    paths: list[Ints]  # for each row, the node of each of its tokens
    rows: Sequence[Sequence[int]]

    def ancestors(self, node: int) -> Ints:
        return np.flatnonzero(self.ends[:node] > node)


def build_tree(rows: Sequence[Sequence[int]]) -> PrefixTree:
    # Sorted rows are a depth-first walk: each shares its longest known prefix with the row before.
    ends = np.zeros(sum(map(len, rows)), dtype=np.int64)
    previous = path = np.empty(0, dtype=np.int64)
    paths, tokens, positions, size = [path] * len(rows), [], [], 0
    for index in sorted(range(len(rows)), key=lambda index: tuple(rows[index])):
        row = np.asarray(rows[index], dtype=np.int64)
        shared = shared_length(previous, row)
        tokens.append(row[shared:])
        positions.append(np.arange(shared, len(row)))
        path = np.concatenate([path[:shared], np.arange(size, size + len(row) - shared)])
        size += len(row) - shared
        ends[path] = size
        paths[index], previous = path, row
    return PrefixTree(np.concatenate(tokens), np.concatenate(positions), ends[:size], paths, rows)


def common_prefix_length(rows: Sequence[Sequence[int]]) -> int:
    """How many tokens all rows begin with."""
    return shared_length(np.asarray(min(rows, key=tuple)), np.asarray(max(rows, key=tuple)))


def shared_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
