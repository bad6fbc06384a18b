"""The `torch_compile` switch. Only small functions of tensors are compiled, once for all layers and lengths."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch

Arguments, Result = ParamSpec("Arguments"), TypeVar("Result")

_is_on = False


def set_compiling(is_on: bool) -> None:
    global _is_on
    _is_on = is_on


def is_compiling() -> bool:
    return _is_on


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    compiled: Any = cache(partial(torch.compile, function, dynamic=True))

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (compiled() if _is_on else function)(*args, **kwargs)

    return call
