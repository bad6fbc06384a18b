"""A person's classes exist only in their sandbox, so their objects leave it as plain values."""

import dataclasses
import io
import operator
import pickle
import sys
import sysconfig
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any

from grpo_lab.core.errors import LabError, rebuild_error

BASIC_TYPES = (int, float, bytes, list, tuple, set, frozenset)


def pickle_plainly(value: Any) -> bytes:
    buffer = io.BytesIO()
    _PlainPickler(buffer).dump(value)
    return buffer.getvalue()


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if _is_known(type(value).__module__):
            return NotImplemented
        return operator.getitem, ([_plain(value)], 0)


@cache
def _is_known(module: str) -> bool:
    """Whether the parent has it too: ours, Python's or an installed library's."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(sys.modules.get(module), "__file__", None)
    if package in ("grpo_lab", *sys.stdlib_module_names) or not file:
        return True
    is_installed = "site-packages" in file or file.startswith(sysconfig.get_path("purelib"))
    return is_installed and not module.startswith("user_")


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    for kind in type(value).__mro__:
        if _is_known(kind.__module__) and dataclasses.is_dataclass(kind):  # as a subclass of Outcome
            return kind(**{field.name: getattr(value, field.name) for field in dataclasses.fields(kind)})
        if _is_known(kind.__module__) and issubclass(kind, LabError):
            return rebuild_error(kind, value.args, vars(value))
        if kind in BASIC_TYPES:
            return kind(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)
