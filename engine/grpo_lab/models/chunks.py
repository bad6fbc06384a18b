"""When memory runs out, doing the same work again on fewer rows at a time."""

import gc
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from grpo_lab.core.failures import explain

T = TypeVar("T")


class Chunks:
    """Remembers what fitted, so that memory runs out once and not at every step."""

    most_rows: int | None = None

    def split(self, rows: int) -> list[slice]:
        size = self.most_rows or rows
        return [slice(start, start + size) for start in range(0, rows, size)]

    def retrying(self, rows: int, work: Callable[[], T]) -> T:
        """`work` splits its rows with `split`. It fails for good only if a single row does not fit."""
        while True:
            size = min(rows, self.most_rows or rows)
            try:
                return work()
            except Exception as error:
                if size == 1 or explain(error).kind != "out_of_memory":
                    raise
            self.most_rows = math.ceil(size / 2)
            gc.collect()  # only here, outside the handler, are the failed attempt's tensors free
            torch.cuda.empty_cache()
