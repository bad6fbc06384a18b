"""The layer that checks a reply's JSON against a schema."""

from typing import Any

from pydantic import field_validator

from engine.errors import ConfigError
from engine.rewards.extraction import json_of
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

    def check_options(self) -> None:
        from referencing import Registry, Resource
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        root = Resource.from_contents(self.definition, default_specification=DRAFT202012)
        pending = [(root, Registry().resolver_with_root(root))]
        while pending:
            part, resolver = pending.pop()
            reference = part.contents.get("$ref") if isinstance(part.contents, dict) else None
            try:
                if reference and "json-schema.org" not in reference:  # the validator has those built in
                    resolver.lookup(reference)
            except Unresolvable:
                why = f"it refers to {reference}, which is not in it"
                raise ConfigError({"layers.json_schema.definition": why}) from None
            pending += [(each, resolver.in_subresource(each)) for each in part.subresources()]

    def score(self, sample: Sample) -> float:
        from jsonschema import validators
        from referencing import Registry

        try:
            value = json_of(sample.parsed)
        except ValueError:
            return 0.0
        # With its own registry, the validator never fetches a $ref from the network.
        return float(validators.validator_for(self.definition)(self.definition, registry=Registry()).is_valid(value))
