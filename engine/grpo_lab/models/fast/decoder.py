"""The shared-prefix decoder: one token at a time, with each prompt's keys and values kept once.

A row attends to a pool of tokens that all rows read, to its own prompt's stem, and to what it has sampled.
The pool is the opening that the prompts share or, where masking the others' costs less than stems, all of them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lab.models.fast.attention import run_backbone, text_inputs
from grpo_lab.models.fast.compiling import fused
from grpo_lab.models.fast.prefix_cache import PrefixCache, prefill
from grpo_lab.models.fast.prefix_tree import shared_opening
from grpo_lab.models.fast.projection import projection
from grpo_lab.models.policy import Policy
from grpo_lab.models.vision import positions_of

GROWTH = 64  # sampled tokens that are allocated at a time
MOST_MASKED = 4096  # rows × other prompts' tokens in the pool


class Store(NamedTuple):
    keys: Tensor  # [batch, dim, tokens]
    values: Tensor  # [batch, tokens, dim]


class Grid(NamedTuple):
    """Seats for the rows, prompt by prompt, so that a prompt's rows hit its stem in a single product."""

    seats: Tensor  # [rows]
    occupants: Tensor  # [seats]; an empty one repeats row 0, and is never read

    @classmethod
    def of(cls, row_prompts: list[int], prompts: int, device: torch.device) -> "Grid":
        width = max(Counter(row_prompts).values())
        taken: Counter[int] = Counter()
        seats, occupants = [], [0] * (prompts * width)
        for row, prompt in enumerate(row_prompts):
            seats.append(prompt * width + taken[prompt])
            occupants[seats[-1]] = row
            taken[prompt] += 1
        return cls(torch.tensor(seats, device=device), torch.tensor(occupants, device=device))

    def multiply(self, rows: Tensor, stems: Tensor) -> Tensor:
        """[kv heads, rows, queries, n] by [kv heads × prompts, n, m]."""
        heads, _, queries, size = rows.shape
        seated = rows.index_select(1, self.occupants).view(len(stems), -1, size)
        return torch.bmm(seated, stems).view(heads, len(self.occupants), queries, -1).index_select(1, self.seats)


@fused
def attend(
    query: Tensor, scale: float, pool: Store, stems: Store | None, grid: Grid | None, own: Store, bias: Tensor
) -> Tensor:
    """query is [rows, kv heads, queries, dim]. The stores' batches are kv heads, those × prompts, and rows × those.

    `bias` is [rows, 1, tokens of the pool, its own and the stem].
    """
    rows, heads, queries, dim = query.shape
    by_row = query.float() * scale
    by_head = by_row.transpose(0, 1).contiguous()
    scores = [
        torch.bmm(by_head.view(heads, -1, dim), pool.keys).unflatten(1, (rows, queries)),
        torch.bmm(by_row.view(-1, queries, dim), own.keys).view(rows, heads, queries, -1).transpose(0, 1),
        *([grid.multiply(by_head, stems.keys)] if grid and stems else []),
    ]
    weights = torch.cat(scores, dim=3).add_(bias).softmax(dim=3)
    on_pool, on_own, *on_stems = weights.split_with_sizes([part.shape[3] for part in scores], dim=3)
    output = torch.bmm(on_pool.flatten(1, 2), pool.values).view(heads, rows, queries, dim)
    if grid and stems:
        output += grid.multiply(on_stems[0], stems.values)
    from_own = torch.bmm(on_own.transpose(0, 1).flatten(0, 1), own.values).view(query.shape)
    return from_own.add_(output.transpose(0, 1)).to(query.dtype)


def bytes_per_token(policy: Policy) -> int:
    config = policy.transformer.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers * 2 * heads * dim * torch.float32.itemsize


class SharedPrefixDecoder:
    def __init__(
        self, policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache | None, most_rows: int
    ) -> None:
        """It begins with a row for each prompt, and they may fork into `most_rows`."""
        self.model, self.prompts, self.cache, self.device = policy.transformer, prompts, cache, policy.device
        tree, self.hidden, layers, self.prompt_places = prefill(policy, prompts, cache)
        longest = max(map(len, prompts))
        is_all_pooled = most_rows * (len(tree.tokens) - longest) <= MOST_MASKED
        self.pooled = len(tree.tokens) if is_all_pooled else shared_opening(prompts)
        seen = np.zeros((len(prompts), max(self.pooled, longest)), dtype=bool)  # of the pool, then of the stem
        stem_nodes = np.zeros((len(prompts), seen.shape[1] - self.pooled), dtype=np.int64)
        for own, stem, path in zip(seen, stem_nodes, tree.paths, strict=True):
            own[path if is_all_pooled else slice(len(path))] = True
            stem[: len(path[self.pooled :])] = path[self.pooled :]
        self.prompt_bias = torch.where(torch.from_numpy(seen).to(self.device), 0.0, -torch.inf)

        self.pools: list[Store] = []
        self.stems: list[Store | None] = []
        stems = torch.from_numpy(stem_nodes).to(self.device)
        while layers:  # each is freed as it is copied
            keys, values = (tensor.to(torch.float32, copy=True) for tensor in layers.pop(0))
            self.pools.append(Store(keys[:, : self.pooled].contiguous().mT, values[:, : self.pooled].contiguous()))
            self.stems.append(
                None if is_all_pooled else Store(keys[:, stems].flatten(0, 1).mT, values[:, stems].flatten(0, 1))
            )

        following = [int(positions_of(prompt).max()) + 1 if policy.vision else len(prompt) for prompt in prompts]
        self.positions = torch.tensor(following, device=self.device)
        heads, _, dim = values.shape
        # [layers, keys and values, rows, kv heads, capacity, dim]
        self.sampled = values.new_empty(len(self.pools), 2, most_rows, heads, 0, dim)
        self.length = 0
        self._seat_rows(list(range(len(prompts))))

    def logits(self) -> Tensor:
        return projection(self.hidden.dtype, self.model.get_output_embeddings())(self.hidden)

    def advance(self, tokens: Tensor) -> None:
        if self.length == self.sampled.shape[4]:
            self._grow(self.length + max(GROWTH, self.length // 2))
        self._look_at(self.length + 1)
        self.slots = [part.unbind() for part in self.sampled[:, :, : len(tokens), :, self.length].unbind(1)]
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
        self.row_prompts, self.row_bias = row_prompts, self.prompt_bias[row_prompts, None]
        self.grid = Grid.of(row_prompts, len(self.prompts), self.device) if self.stems[0] else None

    def _look_at(self, length: int) -> None:
        """Views of so many sampled tokens, made for all layers at once."""
        keys, values = self.sampled[:, :, : len(self.row_prompts), :, :length].flatten(2, 3).unbind(1)
        self.own = list(map(Store, keys.mT.unbind(), values.unbind()))
        on_pool, on_stem = self.row_bias.tensor_split([self.pooled], dim=2)
        self.bias = torch.cat([on_pool, on_pool.new_zeros(len(on_pool), 1, length), on_stem], dim=2)

    def _append(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.slots[0][layer].copy_(key)
        self.slots[1][layer].copy_(value)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._append(layer, key, value)
        return attend(query, scale, self.pools[layer], self.stems[layer], self.grid, self.own[layer], self.bias)
