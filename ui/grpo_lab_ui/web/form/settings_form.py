"""The whole settings form. It names no environment and no layer: their options come from their own models."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from grpo_lab.config.loading import REVISION_KEYS, config_from_keys, settings_of, stale_revisions
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import ConfigError, LabError
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.rewards.registry import BUILT_IN, LayerOptions
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.form.fields import Field, add_fields, specs_of, weight_spec
from grpo_lab_ui.web.form.own_layers import OwnLayers
from grpo_lab_ui.web.form.stages import StageTable

SECTIONS = {
    "sampling": "Sampling",
    "warm_start": "Warm start",
    "train": "Optimiser, KL and loss",
    "lora": "LoRA",
    "eval": "Evaluation",
    "curriculum": "Curriculum",
    "backend": "Back ends",
}
UP_FRONT = ("model", "adapter", "train.max_steps", "train.max_minutes")


class SettingsForm:
    """Call each `lay_out_` method where its fields should go."""

    def __init__(self, context: Context, initial: RunConfig) -> None:
        self.context = context
        self.initial = settings_of(initial)
        self.fields: list[Field] = []
        self.panels: dict[str, gr.Column] = {}  # by the environment or built-in layer that each belongs to
        self.filled = gr.State({})  # the sources and revisions that a preset or a clone last put in
        self.specs = specs_of(RunConfig, "")
        for section in SECTIONS:
            self.specs |= specs_of(type(getattr(initial, section)), f"{section}.")

    def lay_out_essentials(self) -> None:
        self.fields += add_fields({key: self.specs[key] for key in UP_FRONT}, self.initial, ())

    def lay_out_task(self, fold: gr.Accordion) -> None:
        self.task_fold, chosen, help_text = fold, self.initial["env.name"], "What the model is trained on."
        choices = [(f"{name} · {kind.description}", name) for name, kind in ENVIRONMENTS.items()]
        self.env_choice = gr.Dropdown(choices, value=chosen, label="Task", info=help_text, filterable=False)
        self.fields.append(Field("env.name", self.env_choice, help_text, (fold,)))
        for name, kind in ENVIRONMENTS.items():
            values = self.initial if name == chosen else {}
            layers = kind.standing_layers()
            weights = {
                f"rewards.{key}": weight_spec(key, each.weight, each.description) for key, each in layers.items()
            }
            with gr.Column(visible=name == chosen, elem_id=f"task-{name}") as self.panels[name]:
                for specs in (specs_of(kind.Options, "env."), weights):
                    self.fields += add_fields(specs, values, (fold,), name)
                with gr.Accordion("More options", open=False) as more:
                    self.fields += add_fields(specs_of(kind.Options, "env.", advanced=True), values, (fold, more), name)

    def lay_out_layers(self, fold: gr.Accordion) -> None:
        self.layers_fold, help_text = fold, "Added to any that the task has itself."
        ticked = [name for name in BUILT_IN if f"rewards.{name}" in self.initial]
        self.built_in = gr.CheckboxGroup(list(BUILT_IN), value=ticked, label="Built-in layers", info=help_text)
        self.fields.append(Field("rewards", self.built_in, help_text, (fold,)))
        for name, kind in BUILT_IN.items():
            specs = {f"rewards.{name}": weight_spec(name, 1.0, str(kind.__doc__))} | specs_of(kind, f"layers.{name}.")
            with gr.Column(visible=name in ticked) as self.panels[name]:
                self.fields += add_fields(specs, self.initial, (fold,), name)
        self.own_layers = OwnLayers(self.context.store.home / "drafts", self.context.QUIET)
        self.fields += add_fields(specs_of(LayerOptions, "layers."), self.initial, (fold,))
        switches = [self.env_choice, self.built_in]
        gr.on(
            [each.change for each in switches],
            self._panels_for,
            switches,
            list(self.panels.values()),
            trigger_mode="always_last",
            **self.context.QUIET,
        )

    def lay_out_the_rest(self) -> None:
        for section, title in {**SECTIONS, "": "Seed and hardware"}.items():
            keys = [key for key in self.specs if key.rpartition(".")[0] == section and key not in UP_FRONT]
            with gr.Accordion(title, open=False) as fold:
                if section == "curriculum":
                    self.stages = StageTable(self.initial["stages"], fold)
                self.fields += add_fields({key: self.specs[key] for key in keys}, self.initial, (fold,))
        by_key = {field.key: field.component for field in self.fields}
        self.stages.keep_in_step(by_key["curriculum.start_stage"], by_key["train.max_steps"], self.context.QUIET)

    @property
    def inputs(self) -> set[Any]:
        return {field.component for field in self.fields} | self.own_layers.inputs | {self.stages.table, self.filled}

    @property
    def outputs(self) -> list[Any]:
        folds = dict.fromkeys(fold for field in self.fields for fold in field.folds)
        components = [field.component for field in self.fields]
        return [*components, *folds, *self.own_layers.outputs, self.stages.table, self.filled]

    def in_use(self, values: Mapping[Any, Any]) -> list[Field]:
        owners = (None, values[self.env_choice], *values[self.built_in])
        return [field for field in self.fields if field.owner in owners]

    def read(self, values: Mapping[Any, Any]) -> RunConfig:
        given = {}
        for field in self.in_use(values):
            value = values[field.component]
            if value is None and isinstance(field.component, gr.Number):
                raise ConfigError({field.key: "needs a value"})
            is_blank = value is None or (isinstance(value, str) and not value.strip())
            if field.component is not self.built_in and not is_blank:
                given[field.key] = value.strip() if isinstance(value, str) and field.widget != "long" else value
        for key in stale_revisions(values[self.filled] or {}, given):
            given.pop(key, None)
        config = config_from_keys(given | self.own_layers.read(values) | self.stages.read(values))
        return self.context.store.with_runs_adapter(config)

    def filled_with(self, config: RunConfig) -> dict[Any, Any]:
        values = settings_of(config) | {"rewards": [name for name in BUILT_IN if name in config.rewards]}
        updates = {
            field.component: gr.update(value=values[field.key], info=field.help, elem_classes=[])
            for field in self.fields
            if field.key in values and field.owner not in ENVIRONMENTS.keys() - {config.env.name}
        }
        needs_setting_up = {} if config.rewards else {self.task_fold, self.layers_fold}
        return (
            updates
            | {self.filled: {key: values.get(key) for key in (*REVISION_KEYS, *REVISION_KEYS.values())}}
            | self.stages.filled_with(settings_of(config)["stages"])
            | {fold: gr.update(open=True) for fold in needs_setting_up}
        )

    def changed(self, changes: Mapping[str, Any], values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {field.component: changes[field.key] for field in self.in_use(values) if field.key in changes}

    def marked_with(self, problems: Mapping[str, str], values: Mapping[Any, Any]) -> dict[Any, Any]:
        """Each problem beside its field, unfolded; every other field back to its help."""
        updates = {}
        for field in self.in_use(values):
            problem = problems.get(field.key)
            updates[field.component] = gr.update(
                info=problem or field.help, elem_classes=["invalid"] if problem else []
            )
            updates |= {fold: gr.update(open=True) for fold in field.folds if problem}
        in_stages = any(key.startswith("stages") for key in problems)
        return updates | ({self.stages.fold: gr.update(open=True)} if in_stages else {})

    def _panels_for(self, env: str, built_in: list[str]) -> dict[Any, Any]:
        return {panel: gr.update(visible=name in (env, *built_in)) for name, panel in self.panels.items()}

    def refusing(self, error: LabError, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return self.marked_with(error.problems if isinstance(error, ConfigError) else {}, values)
