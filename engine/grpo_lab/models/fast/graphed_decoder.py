"""The shared-prefix decoder on a GPU, where launching a step's kernels takes far longer than running them.

A step is recorded once as a CUDA graph and then replayed, so no shape may change: finished rows go on
computing unseen, and a row attends to its whole cache with the unused part masked.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_lab.models.fast.attention import run_backbone, text_inputs
from grpo_lab.models.fast.compiling import is_compiling
from grpo_lab.models.fast.decoder import SharedPrefixDecoder
from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.policy import Policy

MIN_TOKENS = 8
FIRST_CAPACITY = 256


def is_worth_recording(device: torch.device, max_new_tokens: int) -> bool:
    return device.type == "cuda" and max_new_tokens >= MIN_TOKENS


class _Recorder:
    """Graphs share one pool of memory, or each would leave its own behind. They replay in turn, on one stream."""

    lock, thread = threading.Lock(), threading.local()
    newest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive
    stream: torch.cuda.Stream | None = None


class GraphedDecoder(SharedPrefixDecoder):
    def __init__(
        self,
        policy: Policy,
        prompts: Sequence[Sequence[int]],
        cache: PrefixCache | None,
        row_prompts: list[int],
        max_new_tokens: int,
    ) -> None:
        """It begins with all its rows, each with its place among `prompts`, as none can fork later."""
        super().__init__(policy, prompts, cache, len(row_prompts))
        super().keep_rows(row_prompts)
        self.hidden, self.max_new_tokens = self.hidden[row_prompts], max_new_tokens
        self.live = list(range(len(row_prompts)))
        self.live_index = torch.tensor(self.live, device=policy.device)
        self.tokens = torch.zeros_like(self.live_index)
        self.cursor = torch.zeros(1, dtype=torch.long, device=policy.device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def logits(self) -> Tensor:
        return super().logits()[self.live_index]

    def keep_rows(self, rows: list[int]) -> None:
        self.live, self.live_index = [self.live[row] for row in rows], self.live_index[rows]

    def remember(self, sampled: dict[int, list[int]]) -> None:
        super().remember({self.live[row]: tokens for row, tokens in sampled.items()})

    def advance(self, tokens: Tensor) -> None:
        self.tokens[self.live_index] = tokens
        if self.length == self.sampled.shape[4]:
            capacity = min(self.max_new_tokens, max(FIRST_CAPACITY, 2 * self.length))
            self._grow(capacity)
            self.sampled[..., self.length :, :] = 0  # masked, but a stray NaN would pass the mask
            self._make_views(capacity)
            self.unused = self.bias[..., self.pooled : self.pooled + capacity]
            self.unused[..., self.length :] = -torch.inf
            self.graph = self._record()
        assert self.graph
        self.graph.replay()
        self.length += 1

    def _step(self) -> None:
        self.unused.index_fill_(2, self.cursor, 0)
        self.hidden.copy_(run_backbone(self.model, text_inputs(self.tokens, self.positions + self.cursor), self))
        self.cursor += 1

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _Recorder.lock:
            stream = _Recorder.stream = _Recorder.stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # Not torch.cuda.graph, which collects garbage and empties the allocator's cache every time.
            with torch.cuda.stream(stream):
                # Neither compiling can be recorded, nor cuBLAS setting itself up for each thread and stream.
                if is_compiling() or not getattr(_Recorder.thread, "is_warm", False):
                    self._step()
                    self.cursor -= 1
                    _Recorder.thread.is_warm = True
                pool = _Recorder.newest.pool() if _Recorder.newest else None
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._step()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
            _Recorder.newest = graph
        return graph

    def _append(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.sampled[layer].index_copy_(3, self.cursor, torch.stack([key, value])[:, :, :, None].float())
