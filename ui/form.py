"""The settings form, made from the config's own typed models. It names no environment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import gradio as gr
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from engine.config import RunConfig
from engine.config_files import config_from_keys, flatten
from engine.envs.registry import ENVIRONMENTS

SECTIONS = {
    "sampling": "Sampling",
    "warm_start": "Warm start",
    "train": "Optimiser, KL and loss",
    "lora": "LoRA",
    "eval": "Evaluation",
}
UP_FRONT = ("model", "adapter", "train.max_steps")
ROW_LENGTH = 4


@dataclass(frozen=True)
class Field:
    key: str
    component: Any
    help: str
    fold: gr.Accordion | None
    env: str | None  # the environment that it belongs to, if any


class SettingsForm:
    """Call `lay_out_essentials`, then `lay_out_the_rest`, each where its fields should go."""

    def __init__(self, initial: RunConfig) -> None:
        self.initial = flatten(initial.model_dump())
        self.fields: list[Field] = []
        self.env_panels: dict[str, gr.Column] = {}
        self.specs = _specs(RunConfig, "")
        for section in SECTIONS:
            self.specs |= _specs(type(getattr(initial, section)), f"{section}.")

    def lay_out_essentials(self) -> None:
        self._add_rows({key: self.specs[key] for key in UP_FRONT}, None)

    def lay_out_the_rest(self) -> None:
        with gr.Accordion("Environment and reward layers", open=False) as fold:
            self._add_environments(fold)
        for section, title in {**SECTIONS, "": "Seed and hardware"}.items():
            specs = {key: spec for key, spec in self.specs.items() if key.rpartition(".")[0] == section}
            with gr.Accordion(title, open=False) as fold:
                self._add_rows({key: spec for key, spec in specs.items() if key not in UP_FRONT}, fold)

    @property
    def inputs(self) -> set[Any]:
        return {field.component for field in self.fields}

    @property
    def outputs(self) -> list[Any]:
        folds = dict.fromkeys(field.fold for field in self.fields if field.fold)
        return [*(field.component for field in self.fields), *folds, *self.env_panels.values()]

    def read(self, values: Mapping[Any, Any]) -> RunConfig:
        env = values[self.env_choice]
        given = {field.key: values[field.component] for field in self.fields if field.env in (None, env)}
        return config_from_keys({key: value.strip() or None if isinstance(value, str) else value
                                 for key, value in given.items()})  # fmt: skip

    def filled_with(self, config: RunConfig) -> dict[Any, Any]:
        values = flatten(config.model_dump())
        return self._panels_for(config.env.name) | {
            field.component: gr.update(value=values[field.key], info=field.help, elem_classes=[])
            for field in self.fields
            if field.env in (None, config.env.name)
        }

    def marked_with(self, problems: Mapping[str, str]) -> dict[Any, Any]:
        """Each problem beside its field, unfolded; every other field back to its help."""
        updates = {field.component: gr.update(info=field.help, elem_classes=[]) for field in self.fields}
        for field in self.fields:
            if field.key in problems:
                updates[field.component] = gr.update(info=problems[field.key], elem_classes=["invalid"])
                if field.fold:
                    updates[field.fold] = gr.update(open=True)
        return updates

    def _panels_for(self, env: str) -> dict[Any, Any]:
        return {panel: gr.update(visible=name == env) for name, panel in self.env_panels.items()}

    def _add_environments(self, fold: gr.Accordion) -> None:
        chosen, help_text = self.initial["env.name"], "The task, with its own options and reward layers."
        self.env_choice = gr.Dropdown(list(ENVIRONMENTS), value=chosen, label="Environment", info=help_text)
        self.fields.append(Field("env.name", self.env_choice, help_text, fold, None))
        for name, kind in ENVIRONMENTS.items():
            with gr.Column(visible=name == chosen) as self.env_panels[name]:
                gr.Markdown(kind.description)
                self._add_rows(_specs(kind.Options, "env."), fold, name)
                weights = {
                    f"rewards.{layer}": FieldInfo(
                        annotation=float,
                        default=spec.weight,
                        title=f"Weight of {layer}",
                        description=spec.description,
                    )
                    for layer, spec in kind(kind.Options(name=name)).layers.items()
                }
                self._add_rows(weights, fold, name)
        self.env_choice.input(
            self._panels_for, self.env_choice, list(self.env_panels.values()), api_visibility="private"
        )

    def _add_rows(self, specs: Mapping[str, FieldInfo], fold: gr.Accordion | None, env: str | None = None) -> None:
        keys = list(specs)
        length = math.ceil(len(keys) / math.ceil(len(keys) / ROW_LENGTH)) if keys else 1  # even rows
        for start in range(0, len(keys), length):
            with gr.Row(elem_classes="fields"):
                for key in keys[start : start + length]:
                    spec = specs[key]
                    value = self.initial[key] if env in (None, self.initial["env.name"]) else spec.default
                    self.fields.append(Field(key, _component(key, spec, value), str(spec.description), fold, env))


def _specs(model: type[BaseModel], prefix: str) -> dict[str, FieldInfo]:
    return {prefix + name: spec for name, spec in model.model_fields.items() if spec.title}


def _component(key: str, spec: FieldInfo, value: Any) -> Any:
    shared = {
        "value": value,
        "label": spec.title,
        "info": spec.description,
        "elem_id": f"field-{key.replace('.', '-')}",
        "interactive": True,
        "min_width": 220,
    }
    if get_origin(spec.annotation) is Literal:
        return gr.Dropdown(list(get_args(spec.annotation)), **shared)
    if spec.annotation is bool:
        return gr.Checkbox(**shared)
    if spec.annotation not in (int, float):  # an optional number too, as an empty gr.Number turns into 0
        return gr.Textbox(max_lines=1, **shared)
    return gr.Number(**shared)  # no limits or rounding here: the config refuses a bad value and says why
