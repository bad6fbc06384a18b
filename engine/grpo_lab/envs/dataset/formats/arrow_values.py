"""Arrow's values, from Parquet or the Hub, as the JSON that they were made from would have them."""

import datetime
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import numpy
from pyarrow import types

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.json_scanner import DECODER
from grpo_lab.envs.dataset.formats.limits import MAX_DEPTH, check_columns, too_deep
from grpo_lab.envs.dataset.formats.values import Label, Row, WrittenFloat

Convert = Callable[[Any], Any]
PANDAS_INDEX = "__index_level_0__"


def arrow_rows(batch: Any, features: dict[str, Any]) -> Iterator[Row]:
    """`features` are the `datasets` library's descriptions of the columns, in their JSON form."""
    check_columns(batch.num_columns)
    columns = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if field.name in columns:
            raise InputError(f"has two columns called {field.name!r}")
        if field.name == PANDAS_INDEX and types.is_integer(field.type):
            continue
        try:
            convert = _converter(field.type, features.get(field.name), depth=0)
            columns[field.name] = _list(convert, column.to_pylist())
        except RecursionError:
            raise too_deep(f"column {field.name!r}") from None
        except (ValueError, OverflowError) as error:
            raise InputError(f"column {field.name!r}: {error}") from None
    for cells in zip(*columns.values(), strict=True):
        yield dict(zip(columns, cells, strict=True))


def is_list(kind: Any) -> bool:
    return types.is_nested(kind) and hasattr(kind, "value_type")


def _converter(kind: Any, feature: Any, depth: int) -> Convert:
    """For the values of an Arrow type that are not null."""
    if depth > MAX_DEPTH:
        raise RecursionError
    feature = _item_feature(feature)
    if feature.get("_type") == "Json" or getattr(kind, "extension_name", None) == "arrow.json":
        return DECODER.decode
    if types.is_dictionary(kind):
        return _converter(kind.value_type, feature, depth)
    if types.is_map(kind):
        return partial(_map, _converter(kind.item_type, None, depth + 1))
    if is_list(kind):
        return partial(_list, _converter(kind.value_type, feature, depth + 1))
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type, feature.get(field.name), depth + 1) for field in kind}
        return partial(_struct, fields)
    if types.is_integer(kind) and feature.get("_type") == "ClassLabel":
        return partial(_label, feature.get("names") or [])
    if types.is_float32(kind):
        return _float32
    return _scalar


def _item_feature(feature: Any) -> dict[str, Any]:
    """`datasets` has spelt a list in several ways, and Arrow's type already says where the lists are."""
    if isinstance(feature, list) and feature:
        return _item_feature(feature[0])
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        return _item_feature(feature.get("feature"))
    return feature


def _list(convert: Convert, items: list[Any]) -> list[Any]:
    return [None if item is None else convert(item) for item in items]


def _map(convert: Convert, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    return {str(key): None if item is None else convert(item) for key, item in pairs}


def _struct(fields: dict[str, Convert], struct: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives an object every key that any row has, and cannot tell those from a null that was written."""
    return {name: fields[name](item) for name, item in struct.items() if item is not None}


def _label(names: list[str], number: int) -> Label | None:
    if number < 0:
        return None
    if not names:
        return Label(str(number), number)
    if number >= len(names):
        raise ValueError(f"the label {number} has no name, as there are only {len(names)}")
    return Label(names[number], number)


def _float32(value: float) -> float | None:
    """0.1, where its 32 bits would print as 0.10000000149011612."""
    return _scalar(float(str(numpy.float32(value))))


def _scalar(value: Any) -> Any:
    if isinstance(value, str | int | bytes):
        return value
    if isinstance(value, float):
        return None if value != value else value
    if isinstance(value, Decimal):
        text = format(value, "f")
        return WrittenFloat(text) if "." in text else int(text)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")  # Arrow reads a date in JSON as a timestamp
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, UUID):
        return str(value)
    return value
