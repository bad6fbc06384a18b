"""One new token's attention over the prompts' keys, each kept once, and its own row's.

It is in fp32: Qwen2's scores are too large for 16 bits, and a CPU is slow at small 16-bit products.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from engine.models.compiling import fused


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
