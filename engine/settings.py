"""The base of every table of settings, the run's and the environments' alike."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_switch_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value


def setting(default: Any, title: str, description: str, **limits: Any) -> Any:
    """A field with the label and the sentence of help that the form shows."""
    return Field(default, title=title, description=description, **limits)


def suggest(name: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
