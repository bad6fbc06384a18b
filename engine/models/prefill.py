"""Running prompts through the model, each distinct prefix once, for their keys and values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.models.policy import Policy
from engine.models.prefix_cache import PrefixCache
from engine.models.prefix_tree import Ints, PrefixTree, build_tree, shared_opening
from engine.models.tree_attention import tree_forward

TOKENS_WORTH_A_PASS = 32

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
    tree, layers, keeper = build_tree(prompts), [], cache or _for_loss.get()
    _for_loss.set(None)
    last_nodes = np.array([path[-1] for path in tree.paths])
    known = cache.known(tree, last_nodes) if cache else None
    with torch.set_grad_enabled(keeper is not None and keeper.for_loss):
        hidden = tree_forward(policy, tree, lambda *pair: layers.append(pair), known).detach()
        first = keeper.store(torch.stack([torch.stack(pair) for pair in layers])) if keeper else None
    places = None if first is None else [first + path for path in tree.paths]
    if keeper and places:
        for prompt, own in zip(prompts, places, strict=True):
            keeper.remember(prompt, own)
    last = hidden[known.among_others(last_nodes) if known else last_nodes]
    return Prefill(tree, last, layers, places if cache else None)


def keep_shared_opening(policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache) -> None:
    """For a frozen reference, which meets the same opening text at every step."""
    opening = prompts[0][: shared_opening(prompts)]
    known = cache.known(build_tree([opening]), np.empty(0, dtype=np.int64))
    if len(opening) - (len(known.nodes) if known else 0) >= TOKENS_WORTH_A_PASS:
        prefill(policy, [opening], cache)
        cache.end_turn()
