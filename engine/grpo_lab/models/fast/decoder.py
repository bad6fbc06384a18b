"""The shared-prefix decoder: one token at a time, with each prompt's keys and values kept once.

A row attends to a pool of tokens that all rows read, to the rest of its own prompt (its suffix), and to what it has
sampled. The pool is the prompts' common prefix or, where masking other prompts' tokens costs less, all of them.
Attention is in fp32: Qwen2's scores are too large for 16 bits, and a CPU is slow at small 16-bit products.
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
from grpo_lab.models.fast.prefix_tree import common_prefix_length
from grpo_lab.models.fast.projection import projection
from grpo_lab.models.policy import Policy
from grpo_lab.models.vision import positions_of

GROWTH = 64  # sampled tokens that are allocated at a time
MAX_MASKED = 4096  # rows × other prompts' tokens in the pool


class KeysValues(NamedTuple):
    keys: Tensor  # [batch, dim, tokens]
    values: Tensor  # [batch, tokens, dim]


class RowsByPrompt(NamedTuple):
    """The rows in a padded grid, a line for each prompt, so that one product takes each row with its own suffix."""

    row_cells: Tensor  # [rows]
    cell_rows: Tensor  # [cells]; an empty one repeats row 0, and is never read

    @classmethod
    def of(cls, row_prompts: list[int], prompts: int, device: torch.device) -> "RowsByPrompt":
        width = max(Counter(row_prompts).values())
        taken: Counter[int] = Counter()
        row_cells, cell_rows = [], [0] * (prompts * width)
        for row, prompt in enumerate(row_prompts):
            row_cells.append(prompt * width + taken[prompt])
            cell_rows[row_cells[-1]] = row
            taken[prompt] += 1
        return cls(torch.tensor(row_cells, device=device), torch.tensor(cell_rows, device=device))

    def multiply(self, rows: Tensor, suffixes: Tensor) -> Tensor:
        """[kv heads, rows, queries, n] by [kv heads × prompts, n, m]."""
        heads, _, queries, size = rows.shape
        grouped = rows.index_select(1, self.cell_rows).view(len(suffixes), -1, size)
        return (
            torch.bmm(grouped, suffixes).view(heads, len(self.cell_rows), queries, -1).index_select(1, self.row_cells)
        )


def bytes_per_token(policy: Policy) -> int:
    config = policy.transformer.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers * 2 * heads * dim * torch.float32.itemsize


class SharedPrefixDecoder:
    def __init__(
        self, policy: Policy, prompts: Sequence[Sequence[int]], cache: PrefixCache | None, max_rows: int
    ) -> None:
        """It begins with a row for each prompt, and they may fork into `max_rows`."""
        self.model, self.device = policy.transformer, policy.device
        self.prompts, self.cache = prompts, cache
        tree, self.hidden, layers, self.cache_indices = prefill(policy, prompts, cache)
        longest = max(map(len, prompts))
        is_all_pooled = max_rows * (len(tree.tokens) - longest) <= MAX_MASKED
        self.pooled = len(tree.tokens) if is_all_pooled else common_prefix_length(prompts)
        visible = np.zeros((len(prompts), max(self.pooled, longest)), dtype=bool)  # of the pool, then of the suffix
        suffix_nodes = np.zeros((len(prompts), visible.shape[1] - self.pooled), dtype=np.int64)
        for own, suffix, path in zip(visible, suffix_nodes, tree.paths, strict=True):
            own[path if is_all_pooled else slice(len(path))] = True
            suffix[: len(path[self.pooled :])] = path[self.pooled :]
        self.prompt_bias = torch.where(torch.from_numpy(visible).to(self.device), 0.0, -torch.inf)

        self.pools: list[KeysValues] = []
        self.suffixes: list[KeysValues | None] = []
        nodes = torch.from_numpy(suffix_nodes).to(self.device)
        while layers:  # each is freed as it is copied
            keys, values = (tensor.to(torch.float32, copy=True) for tensor in layers.pop(0))
            self.pools.append(KeysValues(keys[:, : self.pooled].contiguous().mT, values[:, : self.pooled].contiguous()))
            if is_all_pooled:
                self.suffixes.append(None)
            else:
                self.suffixes.append(KeysValues(keys[:, nodes].flatten(0, 1).mT, values[:, nodes].flatten(0, 1)))

        next_positions = [int(positions_of(prompt).max()) + 1 if policy.vision else len(prompt) for prompt in prompts]
        self.positions = torch.tensor(next_positions, device=self.device)
        heads, _, dim = values.shape
        # [layers, keys and values, rows, kv heads, capacity, dim]
        self.sampled = values.new_empty(len(self.pools), 2, max_rows, heads, 0, dim)
        self.length = 0
        self._set_rows(list(range(len(prompts))))

    def logits(self) -> Tensor:
        return projection(self.hidden.dtype, self.model.get_output_embeddings())(self.hidden)

    def advance(self, tokens: Tensor) -> None:
        """Runs one more token of each row through the model."""
        if self.length == self.sampled.shape[4]:
            self._grow(self.length + max(GROWTH, self.length // 2))
        self._make_views(self.length + 1)
        self.slots = [part.unbind() for part in self.sampled[:, :, : len(tokens), :, self.length].unbind(1)]
        self.hidden = run_backbone(self.model, text_inputs(tokens, self.positions + self.length), self)
        self.length += 1

    def remember(self, sampled: dict[int, list[int]]) -> None:
        """Leave rows that have ended in the cache. By row, the tokens that it was advanced with."""
        if not (self.cache and self.cache_indices and sampled):
            return
        states = self.sampled[:, :, list(sampled), :, : self.length].to(self.model.dtype)
        first = self.cache.store(states.transpose(2, 3).flatten(3, 4))
        if first is None:
            return
        for number, (row, tokens) in enumerate(sampled.items()):
            prompt, own = self.row_prompts[row], first + number * self.length + np.arange(self.length)
            self.cache.remember([*self.prompts[prompt], *tokens], np.concatenate([self.cache_indices[prompt], own]))

    def keep_rows(self, rows: list[int]) -> None:
        """A row that is named twice forks. One that stays in its place costs nothing."""
        self.positions = self.positions[rows]
        moved = [place for place, row in enumerate(rows) if place != row]
        filled = self.sampled[..., : self.length, :]
        filled[:, :, moved] = filled[:, :, [rows[place] for place in moved]]
        self._set_rows([self.row_prompts[row] for row in rows])

    def _grow(self, capacity: int) -> None:
        shape, live = self.sampled.shape, len(self.row_prompts)
        grown = self.sampled.new_empty(*shape[:4], capacity, shape[5])
        grown[:, :, :live, :, : self.length] = self.sampled[:, :, :live]
        self.sampled = grown

    def _set_rows(self, row_prompts: list[int]) -> None:
        self.row_prompts, self.row_bias = row_prompts, self.prompt_bias[row_prompts, None]
        self.by_prompt = RowsByPrompt.of(row_prompts, len(self.prompts), self.device) if self.suffixes[0] else None

    def _make_views(self, length: int) -> None:
        """Views of the first `length` sampled tokens, made for all layers at once."""
        keys, values = self.sampled[:, :, : len(self.row_prompts), :, :length].flatten(2, 3).unbind(1)
        self.own = list(map(KeysValues, keys.mT.unbind(), values.unbind()))
        on_pool, on_suffix = self.row_bias.tensor_split([self.pooled], dim=2)
        self.bias = torch.cat([on_pool, on_pool.new_zeros(len(on_pool), 1, length), on_suffix], dim=2)

    def _append(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.slots[0][layer].copy_(key)
        self.slots[1][layer].copy_(value)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._append(layer, key, value)
        return attend(query, scale, self.pools[layer], self.suffixes[layer], self.by_prompt, self.own[layer], self.bias)


@fused
def attend(
    query: Tensor,
    scale: float,
    pool: KeysValues,
    suffixes: KeysValues | None,
    by_prompt: RowsByPrompt | None,
    own: KeysValues,
    bias: Tensor,
) -> Tensor:
    """One new token's attention. `query` is [rows, kv heads, queries, dim].

    The batch of `pool` is kv heads, that of `suffixes` kv heads × prompts, and that of `own` rows × kv heads.
    `bias` is [rows, 1, tokens of the pool, its own and the suffix].
    """
    rows, heads, queries, dim = query.shape
    by_row = query.float() * scale
    by_head = by_row.transpose(0, 1).contiguous()
    scores = [
        torch.bmm(by_head.view(heads, -1, dim), pool.keys).unflatten(1, (rows, queries)),
        torch.bmm(by_row.view(-1, queries, dim), own.keys).view(rows, heads, queries, -1).transpose(0, 1),
    ]
    if by_prompt and suffixes:
        scores.append(by_prompt.multiply(by_head, suffixes.keys))
    weights = torch.cat(scores, dim=3).add_(bias).softmax(dim=3)
    on_pool, on_own, *on_suffixes = weights.split_with_sizes([part.shape[3] for part in scores], dim=3)
    output = torch.bmm(on_pool.flatten(1, 2), pool.values).view(heads, rows, queries, dim)
    if by_prompt and suffixes:
        output += by_prompt.multiply(on_suffixes[0], suffixes.values)
    from_own = torch.bmm(on_own.transpose(0, 1).flatten(0, 1), own.values).view(query.shape)
    return from_own.add_(output.transpose(0, 1)).to(query.dtype)
