"""Configs as text: presets, TOML files and `--set` overrides."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from grpo_lab.config.run_config import RunConfig, parse_config
from grpo_lab.config.sections import LENGTHS
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.core.settings import suggest
from grpo_lab.envs.dataset.tables import SUFFIXES
from grpo_lab.rewards.registry import BUILT_IN, split_key

PRESETS = Path(__file__).parent / "presets"
HUB_PREFIX = "hf:"
INPUT_KEYS = ("env.path", "env.test_path")
PATH_KEYS = ("model", "adapter", *INPUT_KEYS)  # each a Hub id or a path
REVISION_KEYS = {"model": "model_revision", "adapter": "adapter_revision", "env.path": "env.revision"}
Overrides = Sequence[str] | Mapping[str, Any]  # ["train.max_steps=20"] or {"train.max_steps": 20}
LENGTH_KEYS = tuple(f"train.{name}" for name in LENGTHS)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def preset_description(name: str) -> str:
    """A preset's opening comment."""
    return (PRESETS / f"{name}.toml").read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def is_task_file(source: str) -> bool:
    """Data, a Hub dataset written as hf:owner/name, or an environment's code. It says what to learn, but not how."""
    return source.lower().endswith((".py", *SUFFIXES)) or source.startswith(HUB_PREFIX)


def load_config(source: str, overrides: Overrides = ()) -> RunConfig:
    """`source` is a preset's name or a TOML file; an override reads `train.max_steps=20`."""
    path = PRESETS / f"{source}.toml" if source in preset_names() else Path(source)
    if not path.is_file():
        raise InputError(f"{source} is neither a preset nor a file. {suggest(source, preset_names())}")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid UTF-8 TOML: {error}") from None
    return _overridden(_with_absolute_folders(flatten(tables), path.parent), overrides)


def override(config: RunConfig, overrides: Overrides) -> RunConfig:
    return _overridden(flatten(config.model_dump(exclude_none=True)), overrides)


def config_from_keys(values: Mapping[str, Any]) -> RunConfig:
    """From dotted keys, as a form gives them."""
    return parse_config(_nest(_with_absolute_folders(values, Path.cwd())))


def stored_config(file: Path) -> RunConfig:
    """A run's own, whose data and code are beside it."""
    values = flatten(tomllib.loads(file.read_text(encoding="utf-8")))
    return parse_config(_nest(_with_absolute_folders(values, file.parent, INPUT_KEYS)))


def store_settings(file: Path, changes: Mapping[str, Any]) -> None:
    """Change a run's own config, by dotted key. None takes a setting out."""
    values = flatten(tomllib.loads(file.read_text(encoding="utf-8"))) | dict(changes)
    write_text(file, tomli_w.dumps(_nest({key: value for key, value in values.items() if value is not None})))


def with_paths(config: RunConfig, change: Callable[[str], str], keys: Sequence[str] = PATH_KEYS) -> RunConfig:
    return parse_config(_nest(_change_paths(flatten(config.model_dump(exclude_none=True)), change, keys)))


def without_local_paths(config: RunConfig) -> RunConfig:
    """For sharing: a file or folder goes by its name."""
    return with_paths(config, lambda source: Path(source).name if Path(source).is_absolute() else source)


def settings_of(config: RunConfig) -> dict[str, Any]:
    return flatten(config.model_dump())


def to_toml(config: RunConfig) -> str:
    unused = {
        name for name, kind in BUILT_IN.items() if name not in config.rewards and getattr(config.layers, name) == kind()
    }
    return tomli_w.dumps(
        config.model_dump(exclude_none=True, exclude={"layers": unused, **({} if config.stages else {"stages": True})})
    )


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in tables.items():
        if isinstance(value, dict) and prefix in ("", "layers."):
            values |= flatten(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return values


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".", 2 if key.startswith("layers.") else 1)
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {section} is not a table of settings")
        if value is not None or sections != ["rewards"]:  # an empty weight takes the layer out
            table[name] = value
    return tables


def _overridden(values: dict[str, Any], overrides: Overrides) -> RunConfig:
    changes = _with_absolute_folders(override_values(overrides), Path.cwd())
    restaged = changes.get("stages", values.get("stages")) and changes.keys() & {"stages", "curriculum.start_stage"}
    if changes.keys() & LENGTH_KEYS or restaged:
        # A new length replaces the old one, but a time budget stands until it is itself changed.
        values = {key: value for key, value in values.items() if key not in ("train.max_steps", "train.epochs")}
    stale = stale_revisions(values, values | changes) - changes.keys()
    return parse_config(_nest({key: value for key, value in (values | changes).items() if key not in stale}))


def stale_revisions(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    """The keys of revisions that stayed as they were, while what they are revisions of changed."""
    stale = set()
    for source, revision in REVISION_KEYS.items():
        if before.get(source) != after.get(source) and before.get(revision) == after.get(revision):
            stale.add(revision)
    return stale


def override_values(overrides: Overrides) -> dict[str, Any]:
    """By dotted key."""
    if isinstance(overrides, Mapping):
        return flatten(overrides)
    return dict(map(_parse_override, [overrides] if isinstance(overrides, str) else overrides))


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set {text}: write it as key=value, like train.max_steps=20")
    try:
        return key, tomllib.loads(f"value = {value.lower() if value in ('True', 'False') else value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value or None  # a shell has usually eaten the quotes


def _with_absolute_folders(values: Mapping[str, Any], base: Path, keys: Sequence[str] = PATH_KEYS) -> dict[str, Any]:
    def resolve(source: str) -> str:
        path = base / os.path.expanduser(source)  # noqa: PTH111 (Path's raises for an unknown user)
        is_local = source.startswith((".", "~")) or source.lower().endswith((".py", ".pgn", ".fen", ".epd", *SUFFIXES))
        # Anything else is a Hub id. Not resolved through links: a file in the Hub's cache would lose its suffix.
        return os.path.abspath(path) if is_local or os.path.exists(path) else source  # noqa: PTH100, PTH110

    return _change_paths(values, resolve, keys)


def _change_paths(values: Mapping[str, Any], change: Callable[[str], str], keys: Sequence[str]) -> dict[str, Any]:
    """The paths under `keys`, and always those of reward functions."""
    changed = {}
    for key, value in values.items():
        file, name = split_key(key.removeprefix("rewards.").strip("\"'"))
        if key.startswith("rewards.") and file:
            changed[f"rewards.{change(file)}:{name}"] = value
        else:
            changed[key] = change(value) if key in keys and isinstance(value, str) and value else value
    return changed
