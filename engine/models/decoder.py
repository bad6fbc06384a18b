"""The shared-prefix decoder: one token at a time, with each prompt's keys and values kept once.

A row attends to three stores: the trunk that all prompts share, its own prompt's stem, and the
tokens that it has sampled. The rows of one prompt hit its stem in a single product.

Attention is in fp32: Qwen2's scores are too large for 16 bits, and a CPU is slow at small 16-bit products.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.models.attention import run_backbone, text_inputs
from engine.models.policy import Policy
from engine.models.prefill import prefill
from engine.models.prefix_cache import PrefixCache
from engine.models.projection import projection
from engine.models.vision import positions_of

GROWTH = 64  # sampled tokens that are allocated at a time


def bytes_per_token(policy: Policy) -> int:
    config = policy.transformer.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers * 2 * heads * dim * torch.float32.itemsize


class _Shared(NamedTuple):
    """One layer's keys of the prompts, or its values."""

    trunk: Tensor  # [kv heads, trunk tokens, dim]
    stems: Tensor  # [kv heads, prompts, stem tokens, dim]


class SharedPrefixDecoder:
    def __init__(
        self, policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache | None, most_rows: int
    ) -> None:
        """It begins with a row for each prompt, and they may fork into `most_rows`."""
        self.model, self.prompts, self.cache = policy.transformer, prompts, cache
        device = policy.device

        tree, self.hidden, layers, self.prompt_places = prefill(policy, prompts, cache)
        trunk = tree.trunk_length
        stem_nodes = np.full((len(prompts), max(map(len, tree.paths)) - trunk), -1)
        for stem, path in zip(stem_nodes, tree.paths, strict=True):
            stem[: len(path) - trunk] = path[trunk:]
        stems = torch.from_numpy(stem_nodes).to(device)

        self.keys: list[_Shared] = []
        self.values: list[_Shared] = []
        while layers:  # each is freed as it is copied
            for store, tensor in zip((self.keys, self.values), layers.pop(0), strict=True):
                store.append(_Shared(tensor[:, :trunk].to(torch.float32, copy=True), tensor.float()[:, stems]))

        following = [int(positions_of(prompt).max()) + 1 if policy.vision else len(prompt) for prompt in prompts]
        self.positions = torch.tensor(following, device=device)
        self.stem_bias = torch.where(stems >= 0, 0.0, -torch.inf)[:, None]
        heads, _, dim = self.keys[0].trunk.shape
        # [layers, keys and values, rows, kv heads, capacity, dim]
        self.sampled = self.keys[0].trunk.new_empty(len(self.keys), 2, most_rows, heads, 0, dim)
        self.length = 0
        self._seat_rows(list(range(len(prompts))))

    def logits(self) -> Tensor:
        return projection(self.model.get_output_embeddings())(self.hidden)

    def advance(self, tokens: Tensor) -> None:
        if self.length == self.sampled.shape[4]:
            self._grow(self.length + max(GROWTH, self.length // 2))
        self.hidden = run_backbone(self.model, text_inputs(tokens, self.positions + self.length), self)
        self.length += 1

    def remember(self, sampled: dict[int, list[int]]) -> None:
        """Leave rows that have ended in the cache. By row, the tokens that it was advanced with."""
        if not (self.cache and self.prompt_places and sampled):
            return
        states = self.sampled[:, :, list(sampled), :, : self.length].to(self.model.dtype)
        if (first := self.cache.store(states.transpose(2, 3).flatten(3, 4))) is None:
            return
        for number, (row, tokens) in enumerate(sampled.items()):
            prompt, own = self.row_prompts[row], first + number * self.length + np.arange(self.length)
            self.cache.remember([*self.prompts[prompt], *tokens], np.concatenate([self.prompt_places[prompt], own]))

    def keep_rows(self, rows: list[int]) -> None:
        """A row that is named twice forks. One that stays in its place costs nothing."""
        self.positions = self.positions[rows]
        moved = [place for place, row in enumerate(rows) if place != row]
        filled = self.sampled[..., : self.length, :]
        filled[:, :, moved] = filled[:, :, [rows[place] for place in moved]]
        self._seat_rows([self.row_prompts[row] for row in rows])

    def _grow(self, capacity: int) -> None:
        shape, live = self.sampled.shape, len(self.row_prompts)
        grown = self.sampled.new_empty(*shape[:4], capacity, shape[5])
        grown[:, :, :live, :, : self.length] = self.sampled[:, :, :live]
        self.sampled = grown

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
        self.rows_fill_the_grid = occupants == list(range(len(seats)))
        self.seats, self.occupants = (torch.tensor(index, device=self.model.device) for index in (seats, occupants))

    def _to_grid(self, rows: Tensor) -> Tensor:
        """From [kv heads, rows, queries, n] to [kv heads, prompts, the queries of a prompt's seats, n]."""
        seated = rows if self.rows_fill_the_grid else rows.index_select(1, self.occupants)
        return seated.unflatten(1, (len(self.stem_bias), -1)).flatten(2, 3)

    def _from_grid(self, grid: Tensor) -> Tensor:
        seated = grid.unflatten(2, (len(self.occupants) // grid.shape[1], -1)).flatten(1, 2)
        return seated if self.rows_fill_the_grid else seated.index_select(1, self.seats)

    def _append(self, sampled: Tensor, newest: Tensor) -> Tensor:
        """Returns the part of `sampled` to attend to."""
        sampled[: len(newest), :, self.length] = newest
        return sampled[: len(newest), :, : self.length + 1]

    def _own_scores(self, queries: Tensor, own_keys: Tensor) -> Tensor:
        return queries @ own_keys.mT

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self.keys[layer], self.values[layer]
        own_keys, own_values = map(self._append, self.sampled[layer], (key, value))
        by_row = query.float() * scale
        by_head = by_row.transpose(0, 1).contiguous()
        rows = by_head.shape[1:3]
        scores = [
            (by_head.flatten(1, 2) @ keys.trunk.mT).unflatten(1, rows),
            self._from_grid((self._to_grid(by_head) @ keys.stems.mT).add_(self.stem_bias)),
            self._own_scores(by_row, own_keys).transpose(0, 1),
        ]
        weights = torch.cat(scores, dim=3).softmax(dim=3)
        on_trunk, on_stem, on_sampled = weights.split([part.shape[3] for part in scores], dim=3)
        on_prompts = self._from_grid(self._to_grid(on_stem) @ values.stems)
        on_prompts.flatten(1, 2).baddbmm_(on_trunk.flatten(1, 2), values.trunk)
        return (on_sampled.transpose(0, 1) @ own_values).add_(on_prompts.transpose(0, 1)).to(query.dtype)
