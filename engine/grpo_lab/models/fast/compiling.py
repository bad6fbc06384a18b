"""The `torch_compile` switch. It serves decoding, where each operation's overhead outweighs its work.

A layer is compiled in three parts, once for all layers. Larger passes gain nothing from it.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

MAX_ROWS = 64
OPTIONS = {"size_asserts": False, "alignment_asserts": False}  # packed weights have no strides to check
Function = TypeVar("Function", bound=Callable[..., Any])

_is_on = False


def set_compiling(is_on: bool) -> None:
    global _is_on
    _is_on = is_on


def is_compiling() -> bool:
    return _is_on


def fused(function: Function) -> Function:
    """Its first argument has a row for each token."""
    compiled = cache(lambda: torch.compile(function, options=dict(OPTIONS)))

    @wraps(function)
    def call(rows: torch.Tensor, *others: Any) -> Any:
        is_worth_it = _is_on and len(rows) <= MAX_ROWS and not torch.is_grad_enabled()
        return (compiled() if is_worth_it else function)(rows, *others)

    return cast(Function, call)
