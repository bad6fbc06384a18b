"""Layers that need no answer, and look at a reply's form alone: its pattern, tags, length, repetition or JSON."""

import re
from typing import Any, Literal

from pydantic import field_validator

from grpo_lab.core.errors import ConfigError
from grpo_lab.core.settings import Json, setting
from grpo_lab.rewards.extraction import json_of
from grpo_lab.rewards.sample import BuiltIn, Sample

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
KANA = "\u3040-\u30ff"
UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese and Khmer
LEADING_VOWELS = "\u0e40-\u0e44\u0ec0-\u0ec4"  # each starts a syllable of Thai or Lao
WIDE_MARKS = "\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
# Where a script has no spaces, a word is about as many characters as its words have. No word is endless.
WORD = re.compile(
    rf"(?:[{HAN}]|[{KANA}]{{1,3}}|[{UNSPACED}](?:(?![{LEADING_VOWELS}])[{UNSPACED}]){{0,3}}"
    rf"|[^\s{HAN}{KANA}{UNSPACED}]{{1,40}})[{WIDE_MARKS}]?"
)


class Regex(BuiltIn):
    """1 if the reply matches a regular expression."""

    checks_form = reply_can_hang_it = True
    pattern: str | None = setting(None, "Pattern", "A Python regular expression, in which . matches newlines too.")
    whole_reply: bool = setting(True, "Whole reply", "Off accepts a match anywhere in the reply.")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    def check_options(self) -> None:
        if self.pattern == "":
            raise ConfigError({"layers.regex.pattern": "is empty, so it cannot tell one reply from another"})

    def score(self, sample: Sample) -> float:
        find = re.fullmatch if self.whole_reply else re.search
        forms = {sample.reply.text.strip(), sample.parsed.whole.strip()}
        return float(any(find(str(self.pattern), text, re.DOTALL) for text in forms))


class TagFormat(BuiltIn):
    """1 if the reply has each tag once, filled and in order, and then its answer unless the last tag is `answer`."""

    checks_form = True
    tags: str = setting("think", "Tags", "In order, such as: think, answer", pattern=r"^\w+([, ]+\w+)*$")

    def score(self, sample: Sample) -> float:
        names = re.findall(r"\w+", self.tags)
        before, *pieces = re.split(rf"(</?(?:{'|'.join(names)})>)", sample.parsed.whole)
        if before.strip() or pieces[::2] != [f"<{slash}{name}>" for name in names for slash in ("", "/")]:
            return 0.0
        filled = [bool(text.strip()) for text in pieces[1::2]]
        return float(filled == [True, False] * (len(names) - 1) + [True, names[-1] != "answer"])


class Length(BuiltIn):
    """1 for a reply up to a target length, falling to 0 at twice that. Empty and cut-off replies get 0."""

    target: int = setting(32, "Target length", "The longest reply that gets full credit.", ge=1)
    minimum: int = setting(1, "Minimum length", "A shorter reply gets its share of this.", ge=1)
    unit: Literal["words", "characters", "tokens"] = setting("words", "Unit", "What the lengths count.")

    def check_options(self) -> None:
        if self.minimum >= 2 * self.target:
            why = f"a reply that long scores 0, as it is at least twice the target of {self.target}. Raise the target."
            raise ConfigError({"layers.length.minimum": why})

    def score(self, sample: Sample) -> float:
        text = sample.parsed.whole.strip()
        if not text or not sample.reply.finished:
            return 0.0
        lengths = {"words": len(WORD.findall(text)), "characters": len(text), "tokens": len(sample.completion_ids)}
        length = lengths[self.unit]
        return max(0.0, min(1.0, length / self.minimum, 2 - length / self.target))


class Repetition(BuiltIn):
    """The share of the reply's runs of words that are not repeats: 1 with no repetition, and 0 if it is empty."""

    words: int = setting(3, "Words in a run", "The length of the runs that are compared.", ge=1, le=100)

    def score(self, sample: Sample) -> float:
        words = WORD.findall(sample.parsed.whole.casefold())
        runs = [tuple(words[start : start + self.words]) for start in range(len(words) - self.words + 1)]
        if len(runs) < 2:
            return float(bool(words))
        distinct = len(set(runs))
        return distinct / len(runs) if distinct > 1 else 0.0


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
