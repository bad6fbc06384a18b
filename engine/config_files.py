"""Configs as text: presets, TOML files and `--set` overrides."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from engine.config import RunConfig, parse_config
from engine.errors import InputError
from engine.settings import suggest

PRESETS = Path(__file__).parent / "presets"
SOURCE_KEYS = ("model", "adapter")  # each a Hub id or a folder
LENGTH_KEYS = ("train.max_steps", "train.epochs")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def preset_description(name: str) -> str:
    """A preset's opening comment."""
    return (PRESETS / f"{name}.toml").read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def load_config(source: str, overrides: Sequence[str] = ()) -> RunConfig:
    """`source` is a preset's name or a TOML file; an override reads `train.max_steps=20`."""
    path = PRESETS / f"{source}.toml" if source in preset_names() else Path(source)
    if not path.is_file():
        raise InputError(f"{source} is neither a preset nor a file. {suggest(source, preset_names())}")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid UTF-8 TOML: {error}") from None
    return _overridden(_with_absolute_folders(flatten(tables), path.parent), overrides)


def override(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
    return _overridden(flatten(config.model_dump(exclude_none=True)), overrides)


def config_from_keys(values: Mapping[str, Any]) -> RunConfig:
    """From dotted keys, as a form gives them."""
    return parse_config(_nest(_with_absolute_folders(values, Path.cwd())))


def to_toml(config: RunConfig) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in tables.items():
        values |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return values


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if not dot:
            tables[key] = value
        elif isinstance(tables.setdefault(section, {}), dict):
            tables[section][name] = value
        else:
            raise InputError(f"{key}: {section} is not a table of settings")
    return tables


def _overridden(values: dict[str, Any], overrides: Sequence[str]) -> RunConfig:
    changes = _with_absolute_folders(dict(map(_parse_override, overrides)), Path.cwd())
    if changes.keys() & LENGTH_KEYS:
        values = {key: value for key, value in values.items() if key not in LENGTH_KEYS}
    return parse_config(_nest(values | changes))


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set {text}: write it as key=value, like train.max_steps=20")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value or None  # a shell has usually eaten the quotes


def _with_absolute_folders(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    resolved = dict(values)
    for key in SOURCE_KEYS:
        if isinstance(source := values.get(key), str) and source:
            folder = base / os.path.expanduser(source)  # noqa: PTH111 (Path's raises for an unknown user)
            if source.startswith((".", "~")) or os.path.isdir(folder):  # noqa: PTH112 (never raises)
                resolved[key] = str(folder.resolve())
    return resolved
