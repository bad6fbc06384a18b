"""A draft's fields, layers and stages, ready for the templates in static/train/."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from grpo_lab.config.loading import settings_of
from grpo_lab.core.errors import LabError
from grpo_lab.diagnosis.preview import Preview
from grpo_lab.envs.dataset.options import NONE
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.rewards.registry import BUILT_IN, split_key
from grpo_lab_ui.web.form.catalog import NUMBERS, SECTIONS, hints_of, specs_for
from grpo_lab_ui.web.form.draft import CODE_WEIGHT, SWEEP_FIELDS, TEXT_FIELDS, Draft
from grpo_lab_ui.web.form.summary import layer_weights
from grpo_lab_ui.web.form.work import Resolved

MODEL_KEYS = ("model", "model_revision", "adapter", "adapter_revision", "check_adapter_base", "default_checkpoint")


@dataclass(frozen=True)
class Control:
    key: str
    label: str
    help: str
    kind: str  # text, number, long, code, file, column, select or switch
    value: Any
    choices: Sequence[tuple[str, str]] = ()  # each value with its label
    placeholder: str = ""
    is_changed: bool = False
    problem: str = ""


class LayerRow(NamedTuple):
    name: str
    description: str
    key: str  # of its weight
    weight: str | None  # None if the run does not use it
    can_be_ticked: bool
    options: list[Control]
    problem: str


class Controls:
    def __init__(self, draft: Draft, resolved: Resolved, preview: Preview, problems: Mapping[str, str]) -> None:
        self.draft = draft
        self.resolved = resolved
        self.preview = preview
        self.problems = problems
        self.specs = specs_for(draft.env_name)
        # An environment's own code declares its layers, and only running it shows them.
        declared = {f"rewards.{name}": weight for name, weight in preview.own_layers.items()}
        self.settings = declared | _shown_settings(draft, resolved)

    def has(self, key: str) -> bool:
        return key in self.specs or key in TEXT_FIELDS

    def field(self, key: str) -> Control:
        spec = TEXT_FIELDS.get(key) or self.specs[key]
        value = getattr(self.draft, key) if key in TEXT_FIELDS else self.settings.get(key)
        if self.draft.edits.get(key) is not None:  # as typed: a run's id, and not the folder that it stands for
            value = self.draft.edits[key]
        kind = "select" if key == "sweep_key" else _kind_of(spec)
        guess = self.preview.options.get(key.removeprefix("env.")) if kind == "column" else None
        return Control(
            key,
            str(spec.title),
            str(spec.description),
            kind,
            value if kind == "switch" else _text(value),
            self._choices(key, kind, spec),
            placeholder=f"Guessed: {guess}" if guess else "",
            is_changed=key in self.draft.changes,
            problem=self.problems.get(key, ""),
        )

    def fields(self, keys: Sequence[str]) -> list[Control]:
        return [self.field(key) for key in keys if self.has(key)]

    def groups(self) -> dict[str, list[Control]]:
        """Every setting, by the title of its fold."""

        def in_section(section: str) -> list[str]:
            return [key for key in self.specs if key.rpartition(".")[0] == section]

        groups = {"Task": in_section("env"), "Reward layers": in_section("layers"), "Model": list(MODEL_KEYS)}
        for section, title in SECTIONS.items():
            groups[title] = in_section(section)
        groups["Seed and hardware"] = [key for key in in_section("") if key not in MODEL_KEYS]
        groups["Queue several runs"] = list(SWEEP_FIELDS)
        return {title: self.fields(keys) for title, keys in groups.items()}

    def layers(self) -> list[LayerRow]:
        """The task's own, then the person's functions, then the built-in ones."""
        standing = ENVIRONMENTS[self.draft.env_name].standing_layers()
        weights = layer_weights(self.settings) | layer_weights(self.draft.edits)
        from_code = {key.removeprefix("rewards.") for key in self.resolved.code_layers}
        removed = [key for key in layer_weights(self.draft.base) if split_key(key)[0]]
        rows = []
        for key in dict.fromkeys([*(each for each in weights if each not in BUILT_IN), *removed, *BUILT_IN]):
            file, name = split_key(key)
            weight = weights.get(key)
            description = "Your own function." if file else "From the task."
            if key in standing:
                description = standing[key].description
            elif key in BUILT_IN:
                description = str(BUILT_IN[key].__doc__)
            options = [each for each in self.specs if each.startswith(f"layers.{key}.") and weight is not None]
            row = LayerRow(
                name,
                description,
                key=CODE_WEIGHT + name if key in from_code else f"rewards.{key}",
                weight=None if weight is None else _text(weight),
                can_be_ticked=key not in standing and (key in BUILT_IN or key in removed),
                options=self.fields(options),
                problem=self.problems.get(f"rewards.{key}", ""),
            )
            rows.append(row)
        return rows

    def _choices(self, key: str, kind: str, spec: FieldInfo) -> list[tuple[str, str]]:
        if key == "sweep_key":
            choices = [(each, f"{other.title} ({each})") for each, other in self.specs.items() if each != "seed"]
            for layer in layer_weights(self.settings):
                choices.append((f"rewards.{layer}", f"Weight of {split_key(layer)[1]}"))
            if self.draft.sweep_key not in dict(choices):  # a layer that has since been taken out
                choices.append((self.draft.sweep_key, self.draft.sweep_key))
            return choices
        if kind == "column":
            return [(name, name) for name in [*self.preview.table[0], NONE]] if self.preview.table else []
        if kind == "select":
            return [(str(each), str(each)) for each in get_args(spec.annotation)]
        return []


def _shown_settings(draft: Draft, resolved: Resolved) -> dict[str, Any]:
    """The config's. While there is none, the draft's own over the defaults, so that the form can be mended."""
    if resolved.config:
        return settings_of(resolved.config)
    settings: dict[str, Any] = {}
    for key, spec in specs_for(draft.env_name).items():
        settings[key] = None if spec.is_required() else spec.default
    for name, layer in ENVIRONMENTS[draft.env_name].standing_layers().items():
        settings[f"rewards.{name}"] = layer.weight
    settings |= draft.base | dict(resolved.chosen) | draft.edits
    with suppress(LabError):
        settings |= draft.settings()
    return settings | resolved.code_layers


def _kind_of(spec: FieldInfo) -> str:
    if get_origin(spec.annotation) is Literal:
        return "select"
    if spec.annotation is bool:
        return "switch"
    if spec.annotation in NUMBERS:
        return "number"
    return hints_of(spec).get("widget") or "text"


def _text(value: Any) -> str:
    if value is None or value == []:
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
