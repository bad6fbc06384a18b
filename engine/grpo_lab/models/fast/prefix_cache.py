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
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree, build_tree, shared_length, shared_opening
from grpo_lab.models.fast.tree_attention import Known, tree_forward
from grpo_lab.models.policy import Policy

OPENING_STRIDE = 16  # so that a few more tokens, shared by chance, do not make it another opening

_for_loss: ContextVar["PrefixCache | None"] = ContextVar("for_loss", default=None)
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


class Prefill(NamedTuple):
    tree: PrefixTree
    hidden: Tensor  # [prompts, hidden], of each one's last token
    layers: list[tuple[Tensor, Tensor]]  # keys and values [kv heads, nodes, dim]
    places: list[Ints] | None  # of each prompt's tokens in the cache that was given


def prefill(policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache | None = None) -> Prefill:
    tree, layers, holder = build_tree(prompts), [], cache or _for_loss.get()
    _for_loss.set(None)
    last_nodes = np.array([path[-1] for path in tree.paths])
    known = cache.known(tree, last_nodes) if cache else None
    with torch.set_grad_enabled(holder is not None and holder.for_loss):
        hidden = tree_forward(policy, tree, lambda *pair: layers.append(pair), known).detach()
        first = holder.store(torch.stack([torch.stack(pair) for pair in layers])) if holder else None
    places = None if first is None else [first + path for path in tree.paths]
    if holder and places:
        for prompt, own in zip(prompts, places, strict=True):
            holder.remember(prompt, own)
    last = hidden[known.among_others(last_nodes) if known else last_nodes]
    return Prefill(tree, last, layers, places if cache else None)


@contextmanager
def keeping_prompts_for_the_loss() -> Iterator[PrefixCache]:
    """The first batch of single-turn prompts that is sampled from meanwhile need not go through the model again."""
    token = _for_loss.set(cache := PrefixCache(for_loss=True))
    try:
        yield cache
    finally:
        _for_loss.reset(token)
    cache.end_turn()


class KeptOpening:
    """For a frozen reference, which meets the same opening text at every step."""

    def __init__(self) -> None:
        self._tokens: Sequence[int] = ()
        self._cache = PrefixCache()

    def of(self, policy: Policy, prompts: Sequence[Sequence[int]]) -> PrefixCache:
        """What it holds depends on these prompts alone, so that a resumed run rounds as an unbroken one does."""
        tokens = tuple(prompts[0][: shared_opening(prompts) // OPENING_STRIDE * OPENING_STRIDE])
        if tokens != self._tokens:
            self._tokens, self._cache = tokens, PrefixCache()
            if tokens:
                prefill(policy, [tokens], self._cache)
                self._cache.end_turn()
        return self._cache
