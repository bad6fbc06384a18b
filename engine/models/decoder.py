"""The shared-prefix decoder: one token at a time, with each prompt's keys and values kept once.

A row attends to three stores: the trunk that all prompts share, its own prompt's stem, and the
tokens that it has sampled. The rows of one prompt hit its stem in a single product.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.models.attention import run_backbone, text_inputs
from engine.models.policy import Policy
from engine.models.prefix_cache import PrefixCache
from engine.models.prefix_tree import build_tree, shared_length
from engine.models.tree_attention import tree_forward
from engine.models.vision import positions_of

GROWTH = 64  # sampled tokens that are allocated at a time


class _Stores(NamedTuple):
    """One layer's keys, or its values."""

    trunk: Tensor  # [kv heads, trunk tokens, dim]
    stems: Tensor  # [kv heads, prompts, stem tokens, dim]
    sampled: Tensor  # [kv heads, rows, capacity, dim]


class SharedPrefixDecoder:
    def __init__(self, policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache | None) -> None:
        """It begins with a row for each prompt."""
        self.model, self.prompts, self.cache = policy.transformer, prompts, cache
        device = policy.device
        # bf16 products with a handful of queries are several times slower than fp32 on a CPU.
        self.dtype = torch.float32 if device.type == "cpu" else self.model.dtype

        tree = build_tree(prompts)
        trunk = min(shared_length(tree.paths[0], path) for path in tree.paths)
        stem_nodes = np.full((len(prompts), max(map(len, tree.paths)) - trunk), -1)
        for stem, path in zip(stem_nodes, tree.paths, strict=True):
            stem[: len(path) - trunk] = path[trunk:]
        stems = torch.from_numpy(stem_nodes).to(device)

        self.keys: list[_Stores] = []
        self.values: list[_Stores] = []
        for_cache = []

        def keep(key: Tensor, value: Tensor) -> None:
            if cache:
                for_cache.append(torch.stack([key, value]))
            for layers, tensor in ((self.keys, key.to(self.dtype)), (self.values, value.to(self.dtype))):
                nothing_yet = tensor.new_empty(tensor.shape[0], len(prompts), 0, tensor.shape[2])
                layers.append(_Stores(tensor[:, :trunk].clone(), tensor[:, stems], nothing_yet))

        known, last_nodes = cache.known(tree) if cache else None, [path[-1] for path in tree.paths]
        hidden = tree_forward(policy, tree, keep, known)
        self.hidden = hidden[np.searchsorted(known.others(tree), last_nodes) if known else np.array(last_nodes)]
        first_place = cache.store(torch.stack(for_cache)) if cache else None
        self.prompt_places = None if first_place is None else [first_place + path for path in tree.paths]
        following = [int(positions_of(prompt).max()) + 1 if policy.vision else len(prompt) for prompt in prompts]
        self.positions = torch.tensor(following, device=device)
        self.stem_bias = torch.where(stems >= 0, 0.0, -torch.inf).to(self.dtype)[:, None]
        self.length = 0
        self._seat_rows(list(range(len(prompts))))

    def logits(self) -> Tensor:
        return self.model.get_output_embeddings()(self.hidden)

    def advance(self, tokens: Tensor) -> None:
        if self.length == self.keys[0].sampled.shape[2]:
            self._rebuild_sampled(slice(None), self.length + max(GROWTH, self.length // 2))
        self.hidden = run_backbone(self.model, text_inputs(tokens, self.positions + self.length), self)
        self.length += 1

    def remember(self, sampled: dict[int, list[int]]) -> None:
        """Leave rows that have ended in the cache. By row, the tokens that it was advanced with."""
        if not (self.cache and self.prompt_places and sampled):
            return
        rows = list(sampled)
        layers = [
            torch.stack([stores.sampled[:, rows, : self.length].flatten(1, 2) for stores in pair])
            for pair in zip(self.keys, self.values, strict=True)
        ]
        if (first := self.cache.store(torch.stack(layers).to(self.model.dtype))) is None:
            return
        for number, (row, tokens) in enumerate(sampled.items()):
            prompt, own = self.row_prompts[row], first + number * self.length + np.arange(self.length)
            self.cache.remember([*self.prompts[prompt], *tokens], np.concatenate([self.prompt_places[prompt], own]))

    def keep_rows(self, rows: list[int]) -> None:
        """A row that is named twice forks."""
        self.positions = self.positions[rows]
        self._rebuild_sampled(rows, self.keys[0].sampled.shape[2])
        self._seat_rows([self.row_prompts[row] for row in rows])

    def _rebuild_sampled(self, rows: list[int] | slice, capacity: int) -> None:
        for layers in (self.keys, self.values):
            for layer, stores in enumerate(layers):
                kept = stores.sampled[:, rows, : self.length]
                sampled = kept.new_zeros(*kept.shape[:2], capacity, kept.shape[3])
                sampled[:, :, : self.length] = kept
                layers[layer] = stores._replace(sampled=sampled)

    def _seat_rows(self, row_prompts: list[int]) -> None:
        """Give each row a seat in a grid of prompts by rows a prompt."""
        self.row_prompts = row_prompts
        width = max(Counter(row_prompts).values())
        taken: Counter[int] = Counter()
        seats = []
        for prompt in row_prompts:
            seats.append(prompt * width + taken[prompt])
            taken[prompt] += 1
        occupants = [0] * (len(self.stem_bias) * width)  # an empty seat repeats row 0, and is never read
        for row, seat in enumerate(seats):
            occupants[seat] = row
        self.seats, self.occupants = (torch.tensor(index, device=self.model.device) for index in (seats, occupants))

    def _per_prompt_product(self, rows: Tensor, stems: Tensor, bias: Tensor | None = None) -> Tensor:
        """[kv heads, rows, queries, n] times each row's own [n, m] of `stems`."""
        heads, _, queries, width = rows.shape
        seats, prompts = len(self.occupants), stems.shape[1]
        product = rows.index_select(1, self.occupants).view(heads, prompts, seats // prompts * queries, width) @ stems
        if bias is not None:
            product += bias
        return product.view(heads, seats, queries, stems.shape[3]).index_select(1, self.seats)

    def _append(self, sampled: Tensor, newest: Tensor) -> Tensor:
        """Returns the part of `sampled` to attend to."""
        sampled[:, :, self.length] = newest
        return sampled[:, :, : self.length + 1]

    def _own_scores(self, queries: Tensor, own_keys: Tensor) -> Tensor:
        return queries @ own_keys.mT

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self.keys[layer], self.values[layer]
        own_keys, own_values = self._append(keys.sampled, key), self._append(values.sampled, value)
        scaled = query.to(self.dtype).contiguous() * scale
        rows = scaled.shape[1:3]
        scores = [
            (scaled.flatten(1, 2) @ keys.trunk.mT).unflatten(1, rows),
            self._per_prompt_product(scaled, keys.stems.mT, self.stem_bias),
            self._own_scores(scaled, own_keys),
        ]
        weights = torch.cat(scores, dim=3).softmax(dim=3)
        on_trunk, on_stem, on_sampled = weights.split([part.shape[3] for part in scores], dim=3)
        output = on_sampled @ own_values
        output += (on_trunk.flatten(1, 2) @ values.trunk).unflatten(1, rows)
        output += self._per_prompt_product(on_stem, values.stems)
        return output.to(query.dtype)
