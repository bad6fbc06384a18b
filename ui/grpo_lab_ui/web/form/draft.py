"""The form as one value. A preset, a clone or a new source replaces it, and an edit makes a changed copy of it."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from grpo_lab.config.loading import HUB_PREFIX, INPUT_KEYS, REVISION_KEYS, flatten, load_config, stale_revisions
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError
from grpo_lab.core.settings import setting
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.options import EnvOptions
from grpo_lab.rewards.registry import BUILT_IN, split_key
from grpo_lab_ui.web.form.catalog import NUMBERS, hints_of, specs_for
from grpo_lab_ui.web.form.stages import stage_rows, stages_from_rows, total_steps

EDITOR_FILE = "editor.py"
CODE_WEIGHT = "code_weights."  # before a function's name, as the key of its weight's field
SOURCE_KEYS = ("env.path", "env.url")
# They say how to read one source, and would be wrong for the next.
ABOUT_THE_SOURCE = {
    *(f"env.{name}" for name in DatasetOptions.model_fields.keys() - EnvOptions.model_fields.keys()),
    *("env.url", "env.options", "env.entry", "env.reset_arguments", "env.tasks", "env.layer_fields"),
}
SWEEP_FIELDS = ("sweep_key", "sweep_values", "seeds")
OTHER_LENGTH = {"train.max_steps": "train.epochs", "train.epochs": "train.max_steps"}
# They follow other settings until the person sets them, so setting one to the base's value is still an edit.
FOLLOWERS = (*OTHER_LENGTH, *REVISION_KEYS.values())


class Draft(BaseModel, frozen=True):
    origin: str = ""  # like "Preset quickstart"
    preset: str = ""
    base: dict[str, Any] = {}  # all the settings of a preset or a cloned run. With none, the planner chooses.
    edits: dict[str, Any] = {}  # what the person set, as typed. None empties a setting, or takes a layer out.
    code_weights: dict[str, str] = {}
    code: str = setting(
        "", "Your own reward functions", "Each function with TRL’s reward signature is a layer.", widget="code"
    )
    code_file: str = setting("", "Reward functions from a file", "A Python file’s path.", widget="file")
    name: str = setting("", "Run name", "")
    sweep_key: str = setting("train.learning_rate", "Setting to vary", "Start queues a run for each value and seed.")
    sweep_values: str = setting("", "Its values", "With commas between, like 1e-5, 1e-4.")
    seeds: str = setting("", "Seeds", "With commas between, like 0, 1, 2.")
    bench_text: str = setting(
        "", "Completions to try", "One on each line. For longer ones, put a line of --- between them.", widget="long"
    )
    bench_number: str = setting("0", "Problem", "Which training problem.")

    @classmethod
    def of_preset(cls, name: str) -> Self:
        return cls(origin=f"Preset {name}", preset=name, base=_given_settings(load_config(name)))

    @classmethod
    def of_clone(cls, config: RunConfig, label: str) -> Self:
        """Code that came from the editor goes back there."""
        base = _given_settings(config)
        code = ""
        weights = {}
        for key, weight in config.rewards.items():
            file, name = split_key(key)
            if file and Path(file).name == EDITOR_FILE and Path(file).is_file():
                code = Path(file).read_text(encoding="utf-8")
                weights[name] = str(weight)
                del base[f"rewards.{key}"]
        return cls(origin=f"Clone of {label}", base=base, code=code, code_weights=weights)

    @classmethod
    def of_source(cls, source: str, is_environment: bool) -> Self:
        source = source.strip().removeprefix(HUB_PREFIX)
        if not source:
            raise InputError("Choose a file, or type where to find it.")
        if source.lower().endswith(".py"):
            return cls(origin="Your environment", edits={"env.name": "python", "env.path": source})
        if is_environment:
            key = "env.url" if "://" in source else "env.path"
            return cls(origin="Your environment", edits={"env.name": "openenv", key: source})
        return cls(origin="Your data", edits={"env.name": "dataset", "env.path": source})

    @property
    def is_planned(self) -> bool:
        return not self.base

    @property
    def env_name(self) -> str:
        return str((self.base | self.edits)["env.name"])

    @property
    def source(self) -> str:
        """The file, Hub id or URL that the task comes from, if any."""
        settings = self.base | self.edits
        return settings.get("env.path") or settings.get("env.url") or ""

    @property
    def changes(self) -> dict[str, Any]:
        """The edits, but for those that name the task."""
        return _without(self.edits, {"env.name", *SOURCE_KEYS})

    @property
    def holds_work(self) -> bool:
        return bool(self.edits or self.code.strip() or self.code_file or self.sweep_lists)

    @property
    def sweep_lists(self) -> list[str]:
        lists = [(self.sweep_key, self.sweep_values), ("seed", self.seeds)]
        return [f"{key}={listed}" for key, listed in lists if listed.strip()]

    def fingerprint(self) -> str:
        """The same only for drafts that make the same config, from files that have not changed."""
        parts = [self.base, self.edits, self.code, self.code_file, self.code_weights, self.file_times()]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def file_times(self) -> list[int]:
        settings = self.base | self.edits
        written = []
        for file in filter(None, [*map(settings.get, INPUT_KEYS), self.code_file]):
            with suppress(OSError, ValueError, RuntimeError):
                written.append(Path(file).expanduser().stat().st_mtime_ns)
        return written

    def given(self) -> dict[str, Any]:
        """The edits, as a config takes them. What is no number stays text, for the config to refuse."""
        return {key: self._typed(key) for key in self.edits}

    def settings(self) -> dict[str, Any]:
        """The base with the edits, by dotted key."""
        given = self.given()
        settings = self.base | given
        for key in stale_revisions(self.base, settings) - given.keys():
            settings.pop(key, None)
        steps = total_steps(settings)
        if steps and steps != total_steps(self.base) and not given.keys() & OTHER_LENGTH.keys():
            settings |= {"train.max_steps": steps, "train.epochs": None}
        for key, other in OTHER_LENGTH.items():
            if given.get(key) is not None and other not in given:
                settings.pop(other, None)
        return settings

    def with_value(self, key: str, value: Any, chosen: Mapping[str, Any]) -> Self:
        """After a field was changed. `chosen` is what the planner chose, which the form shows like the base."""
        is_about_layers = key.startswith(("rewards.", "code"))
        draft = self._with_layers_kept(chosen) if is_about_layers else self
        if key in TEXT_FIELDS:
            return draft.model_copy(update={key: str(value)})
        if key.startswith(CODE_WEIGHT):
            weights = self.code_weights | {key.removeprefix(CODE_WEIGHT): str(value)}
            return draft.model_copy(update={"code_weights": weights})
        if key.startswith("rewards."):
            return draft._with_edit(key, value)
        if key.startswith("stages."):
            _, number, column = key.split(".")
            rows = self.stage_rows(chosen)
            rows[int(number) - 1][column] = str(value).strip()
            return self.with_stages(rows)
        return self._with_setting(key, value, chosen)

    def without_edit(self, key: str) -> Self:
        return self.model_copy(update={"edits": _without(self.edits, {key})})

    def stage_rows(self, chosen: Mapping[str, Any]) -> list[dict[str, str]]:
        return stage_rows((self.base | dict(chosen) | self.edits).get("stages", []))

    def with_stages(self, rows: list[dict[str, str]]) -> Self:
        if not self.is_planned and rows == stage_rows(self.base.get("stages", [])):
            return self.without_edit("stages")
        return self.model_copy(update={"edits": self.edits | {"stages": rows}})

    def _typed(self, key: str) -> Any:
        value = self.edits[key]
        if key == "stages":
            return stages_from_rows(value)
        spec = specs_for(self.env_name).get(key)
        kind: Any = spec.annotation if spec else None
        if key.startswith("rewards."):
            kind = float
        if kind in NUMBERS:
            with suppress(ValidationError):
                return TypeAdapter(kind).validate_python(value)
        return value

    def _with_setting(self, key: str, value: Any, chosen: Mapping[str, Any]) -> Self:
        spec = specs_for(self.env_name).get(key)
        if spec is None:
            raise InputError(f"This task has no setting {key}.")
        if isinstance(value, str) and (hints_of(spec).get("widget") != "long" or not value.strip()):
            value = value.strip()
        if key in SOURCE_KEYS:
            return self._with_source(key, value or None)
        draft = self.without_edit(REVISION_KEYS.get(key, ""))
        if value != "":
            return draft.without_edit(OTHER_LENGTH.get(key, ""))._with_edit(key, value)
        can_be_empty = spec.default in (None, "", [])
        if can_be_empty and (self.base | dict(chosen)).get(key) not in (None, ""):
            return draft._with_edit(key, None if spec.default is None else "")
        return draft.without_edit(key)

    def _with_edit(self, key: str, value: Any) -> Self:
        edited = self.model_copy(update={"edits": self.edits | {key: value}})
        if not self.is_planned and key not in FOLLOWERS and edited._typed(key) == self.base.get(key):
            return self.model_copy(update={"edits": _without(self.edits, {key})})
        return edited

    def _with_source(self, key: str, source: str | None) -> Self:
        if source == (self.base | self.edits).get(key):
            return self
        stale = set(ABOUT_THE_SOURCE)
        if self.is_planned:
            stale |= {each for each in self.edits if each.startswith(("rewards.", "layers."))}
        elif self.env_name in ("python", "openenv"):
            stale |= {each for each in self.base | self.edits if _is_declared_layer(each)}
        base = _without(self.base, stale)
        edits = _without(self.edits, stale)
        if source is not None:
            edits[key] = source
        return self.model_copy(update={"base": base, "edits": edits})

    def _with_layers_kept(self, chosen: Mapping[str, Any]) -> Self:
        """The planner chooses layers only if the person sets none, and changing one must not lose the others."""
        kept = {key: value for key, value in chosen.items() if key.startswith(("rewards.", "layers."))}
        return self.model_copy(update={"edits": kept | self.edits})


TEXT_FIELDS = {name: spec for name, spec in Draft.model_fields.items() if spec.title}


def _given_settings(config: RunConfig) -> dict[str, Any]:
    return flatten(config.model_dump(exclude_none=True))


def _without(settings: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _is_declared_layer(key: str) -> bool:
    """By the environment's own code or server."""
    section, _, layer = key.partition(".")
    return section == "rewards" and layer not in BUILT_IN and split_key(layer)[0] is None
