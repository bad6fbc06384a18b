"""Reading JSON that a model wrote."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

MAX_DEPTH = 64
STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]', re.DOTALL)
OPENING = re.compile(r"[{]|\[(?! ?(?!true|false|null)[^\W\d])")  # a bracket before a word is prose


def load_json(text: str) -> Any:
    """Raises ValueError unless all of the text is JSON."""
    try:
        # int refuses NaN and Infinity, as JSON does.
        value = json.loads(text, parse_constant=int, object_pairs_hook=one_value_each)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [child for each in level for child in _children(each)]
        if not level:
            return value
    raise ValueError("nested too deeply")


def one_value_each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Raises ValueError if a key has two different values. That is a hedge, and readers differ on which counts."""
    fields: dict[Any, Any] = {}
    for key, value in pairs:
        if key in fields and json.dumps(fields[key], sort_keys=True) != json.dumps(value, sort_keys=True):
            raise ValueError(f"the key {key!r} has two values")
        fields[key] = value
    return fields


def json_values(text: str) -> list[Any]:
    """The objects and lists that stand in prose. A part of a broken one is not among them."""
    values = []
    opening = OPENING.search(text)
    while opening:
        end = _end_of_brackets(text, opening.start())
        with suppress(ValueError):
            values.append(load_json(text[opening.start() : end]))
        opening = OPENING.search(text, end)
    return values


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for token in STRING_OR_BRACKET.finditer(text, start):
        if token[0] in ("{", "["):
            depth += 1
        elif token[0] in ("}", "]"):
            depth -= 1
        if depth == 0:
            return token.end()
    return len(text)
