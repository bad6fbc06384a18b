"""Running prompts through the model, each distinct prefix once, for their keys and values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree, build_tree, shared_opening
from grpo_lab.models.fast.tree_attention import tree_forward
from grpo_lab.models.policy import Policy

OPENING_STRIDE = 16  # so that a few more tokens, shared by chance, do not make it another opening

_for_loss: ContextVar[PrefixCache | None] = ContextVar("for_loss", default=None)


class Prefill(NamedTuple):
    tree: PrefixTree
    hidden: Tensor  # [prompts, hidden], of each one's last token
    layers: list[tuple[Tensor, Tensor]]  # keys and values [kv heads, nodes, dim]
    places: list[Ints] | None  # of each prompt's tokens in the cache that was given


@contextmanager
def keeping_prompts_for_the_loss() -> Iterator[PrefixCache]:
    """The first batch of single-turn prompts that is sampled from meanwhile need not go through the model again."""
    token = _for_loss.set(cache := PrefixCache(for_loss=True))
    try:
        yield cache
    finally:
        _for_loss.reset(token)
    cache.end_turn()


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
