"""The KV cache: keys and values that one pass through the model leaves for a later one with the same weights.

`prefill` fills it. A turn of a batch of episodes leaves them for the next turn, and sampling for the loss.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lab.models.devices import total_memory
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree, build_tree, common_prefix_length, shared_length
from grpo_lab.models.fast.tree_attention import CachedNodes, tree_forward
from grpo_lab.models.policy import Policy

PREFIX_STRIDE = 16  # so that a few more tokens, shared by chance, do not make it another prefix

_for_loss: ContextVar["PrefixCache | None"] = ContextVar("for_loss", default=None)
MEMORY_SHARE = 0.1  # beyond it nothing more is kept, and the next pass runs those tokens again


class PrefixCache:
    """States are [layers, keys and values, kv heads, tokens, dim]."""

    def __init__(self, for_loss: bool = False) -> None:
        """`for_loss` keeps prompts alone, with the graph that made them, which serves one backward pass."""
        self.for_loss = for_loss
        self._states: Tensor | None = None
        self._rows: list[tuple[tuple[int, ...], Ints]] = []  # sorted: tokens, and their indices in the states
        self._new_states: list[Tensor] = []
        self._new_rows: list[tuple[tuple[int, ...], Ints]] = []

    def lookup(self, tree: PrefixTree, needed: Ints) -> CachedNodes | None:
        """The tree's nodes that are cached, less those whose hidden states are `needed`."""
        if self._states is None:
            return None
        indices = np.full(len(tree.tokens), -1)
        for row, path in zip(tree.rows, tree.paths, strict=True):
            # Of sorted rows, the one that shares most is a neighbour.
            after = bisect(self._rows, tuple(row), key=lambda entry: entry[0])
            for tokens, kept in self._rows[max(0, after - 1) : after + 1]:
                length = shared_length(np.asarray(row), np.asarray(tokens))
                indices[path[:length]] = kept[:length]
        indices[needed] = -1
        nodes = np.flatnonzero(indices >= 0)
        return CachedNodes(nodes, self._states, indices[nodes])

    def store(self, states: Tensor) -> int | None:
        """Returns the index of the first of these tokens, or None if there is no room."""
        held = sum(each.nbytes for each in self._new_states)
        if held + states.nbytes > MEMORY_SHARE * total_memory(states.device):
            return None
        self._new_states.append(states)
        return sum(each.shape[3] for each in self._new_states[:-1])

    def remember(self, tokens: Sequence[int], indices: Ints) -> None:
        self._new_rows.append((tuple(tokens), indices))

    def end_turn(self) -> None:
        self._states = None  # freed before the copy
        self._states = torch.cat(self._new_states, dim=3) if self._new_states else None
        self._rows = sorted(self._new_rows, key=lambda entry: entry[0])
        self._new_states, self._new_rows = [], []


class Prefill(NamedTuple):
    tree: PrefixTree
    hidden: Tensor  # [prompts, hidden], of each one's last token
    layers: list[tuple[Tensor, Tensor]]  # keys and values [kv heads, nodes, dim]
    indices: list[Ints] | None  # of each prompt's tokens in the cache that was given


def prefill(policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache | None = None) -> Prefill:
    """Runs prompts through the model, each distinct prefix once, for their keys and values."""
    tree, layers = build_tree(prompts), []
    target = cache or _for_loss.get()
    _for_loss.set(None)
    last_nodes = np.array([path[-1] for path in tree.paths])
    cached = cache.lookup(tree, last_nodes) if cache else None
    with torch.set_grad_enabled(target is not None and target.for_loss):
        hidden = tree_forward(policy, tree, lambda *pair: layers.append(pair), cached).detach()
        first = target.store(torch.stack([torch.stack(pair) for pair in layers])) if target else None
    indices = None
    if target and first is not None:
        indices = [first + path for path in tree.paths]
        for prompt, own in zip(prompts, indices, strict=True):
            target.remember(prompt, own)
    last = hidden[cached.index_among_uncached(last_nodes) if cached else last_nodes]
    return Prefill(tree, last, layers, indices if cache else None)


@contextmanager
def caching_prompts_for_loss() -> Iterator[PrefixCache]:
    """The first batch of single-turn prompts that is sampled from meanwhile need not go through the model again."""
    cache = PrefixCache(for_loss=True)
    token = _for_loss.set(cache)
    try:
        yield cache
    finally:
        _for_loss.reset(token)
    cache.end_turn()


class ReferencePrefixCache:
    """For a frozen reference, which meets the same prompt prefix at every step."""

    def __init__(self) -> None:
        self._tokens: Sequence[int] = ()
        self._cache = PrefixCache()

    def of(self, policy: Policy, prompts: Sequence[Sequence[int]]) -> PrefixCache:
        """What it holds depends on these prompts alone, so that a resumed run rounds as an unbroken one does."""
        tokens = tuple(prompts[0][: common_prefix_length(prompts) // PREFIX_STRIDE * PREFIX_STRIDE])
        if tokens != self._tokens:
            self._tokens, self._cache = tokens, PrefixCache()
            if tokens:
                prefill(policy, [tokens], self._cache)
                self._cache.end_turn()
        return self._cache
