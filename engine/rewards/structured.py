"""Layers for replies in JSON."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import field_validator

from engine.errors import InputError
from engine.rewards.extraction import extract_json
from engine.rewards.sample import BuiltIn, Sample
from engine.settings import Json, setting


class JsonSchema(BuiltIn):
    """1 if the reply holds JSON that fits a schema."""

    checks_form = True
    reply_can_hang_it = True  # a schema may hold patterns
    definition: Json[dict[str, Any]] = setting({"type": "object"}, "Schema", "A JSON Schema.", widget="long")

    @field_validator("definition")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        from jsonschema import SchemaError, validators

        try:
            validators.validator_for(schema).check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"not a JSON Schema: {error.message}") from None
        return schema

    def score(self, sample: Sample) -> float:
        from jsonschema import validators
        from referencing import Registry

        try:
            value = extract_json(sample.reply.text)
        except ValueError:
            return 0.0
        # With its own registry, the validator never fetches a $ref from the network.
        return float(validators.validator_for(self.definition)(self.definition, registry=Registry()).is_valid(value))


class JsonMatch(BuiltIn):
    """The share of fields on which the reply's JSON and the answer's agree. Extra fields count against it."""

    needs_answer = True

    def score(self, sample: Sample) -> float:
        try:
            expected = _fields(str(sample.answer))
        except ValueError:
            raise InputError(f"the answer {sample.answer!r} is not JSON") from None
        try:
            given = _fields(sample.reply.text)
        except ValueError:
            return 0.0
        agreed = sum(path in given and given[path] == value for path, value in expected.items())
        return agreed / len(expected.keys() | given.keys())


def _fields(text: str) -> dict[tuple[Any, ...], Any]:
    return dict(_leaves(plain_calls(extract_json(text)), ()))


def plain_calls(value: Any) -> Any:
    """Tool calls as {name, arguments}, whichever API's wrapping they came in."""
    if isinstance(value, list) and value and all(map(_is_call, value)):
        return plain_calls(value[0]) if len(value) == 1 else [plain_calls(call) for call in value]
    if not _is_call(value):
        return value
    call = value.get("function", value)
    arguments = call.get("arguments", call.get("parameters"))
    with suppress(ValueError):
        arguments = extract_json(arguments) if isinstance(arguments, str) else arguments
    return {"name": call["name"], "arguments": arguments}


def _is_call(value: Any) -> bool:
    call = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(call, dict) and call.keys() - {"id", "type"} in ({"name", "arguments"}, {"name", "parameters"})


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, (isinstance(value, bool), value)  # true is not 1, though 1.0 is
