"""The model's forward and backward passes beneath a loss, in chunks if memory runs out.

The loss sees log-probs that are cut from the model's graph, so it is computed once and on the whole micro-batch,
whatever the chunks. Its gradient for each log-prob is small enough to keep, and is all that a second try needs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.chunks import Chunks

Scores = Sequence[Tensor]  # each [rows, ...]
Score = Callable[[slice], Scores]  # of some of a micro-batch's rows, always at the same width


class _Pass(NamedTuple):
    score: Score
    rows: int
    leaves: Scores


class Backprop:
    def __init__(self, clear_gradients: Callable[[], None], scale: Callable[[Tensor], Tensor]) -> None:
        self.clear_gradients, self.scale, self.chunks = clear_gradients, scale, Chunks()
        self._passes: list[_Pass] = []  # whose gradients the weights hold
        self._graph: Scores | None = None  # of the latest, if it went through whole

    @torch.no_grad()
    def values(self, score: Score, rows: int) -> Scores:
        return self.chunks.retrying(
            rows, lambda: [torch.cat(parts) for parts in zip(*map(score, self.chunks.split(rows)), strict=True)]
        )

    def forward(self, score: Score, rows: int) -> Scores:
        self._graph = self.chunks.retrying(rows, lambda: None if self.chunks.split(rows)[1:] else score(slice(rows)))
        leaves = [each.detach().requires_grad_() for each in self._graph or self.values(score, rows)]
        self._passes.append(_Pass(score, rows, leaves))
        return leaves

    def backward(self) -> None:
        """After the loss's own backward pass."""
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            graph, self._graph = self._graph, None
            if graph:
                return self._push(graph, self._passes[-1].leaves, slice(None))
            if attempts > 1:  # some weights have had their part of the failed pass, and others not
                self.clear_gradients()
            for score, rows, leaves in self._passes if attempts > 1 else self._passes[-1:]:
                for part in self.chunks.split(rows):
                    self._push(score(part), leaves, part)

        self.chunks.retrying(self._passes[-1].rows, attempt)

    def forget(self) -> None:
        """The gradients so far have been taken from the weights."""
        self._passes.clear()

    def _push(self, outputs: Scores, leaves: Scores, part: slice) -> None:
        used = [
            (output, self.scale(leaf.grad[part]))
            for output, leaf in zip(outputs, leaves, strict=True)
            if output.requires_grad and leaf.grad is not None
        ]
        torch.autograd.backward([output for output, _ in used], [gradient for _, gradient in used])
