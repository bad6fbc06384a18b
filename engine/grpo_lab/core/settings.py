"""The base of every table of settings, the run's and the environments' alike."""

import json
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationInfo, field_validator

URL_PATTERN = r"^https?://[^\s@?#]+$"  # no password or key, as a config is stored and published
T = TypeVar("T")


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _from_commas(value: Any) -> Any:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


# Each is given as a TOML value or as text, and stored as text: TOML has no null, and a form has only text.
Json = Annotated[T, BeforeValidator(_from_json), PlainSerializer(lambda value: json.dumps(value, ensure_ascii=False))]
AsText = Annotated[T, BeforeValidator(str)]  # for choices that include numbers
Names = Annotated[list[str], BeforeValidator(_from_commas), PlainSerializer(lambda names: ", ".join(names))]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_switch_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value


def setting(
    default: Any, title: str, description: str, widget: str | None = None, advanced: bool = False, **limits: Any
) -> Any:
    """A field with the label and the sentence of help that the form shows. A widget is file, column or long."""
    hints: dict[str, Any] = {"widget": widget, "advanced": advanced}
    return Field(default, title=title, description=description, json_schema_extra=hints, **limits)


def suggest(name: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
