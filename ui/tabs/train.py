"""Train: pick a preset, change what you like, start."""

from typing import Any

import gradio as gr

from engine.config_files import load_config, preset_description, preset_names
from engine.errors import ConfigError
from engine.hardware import describe_hardware, suggested_preset
from ui.context import Context, run_choices
from ui.form import SettingsForm
from ui.markup import note


def build(context: Context, tab: gr.Tab) -> None:
    form = SettingsForm(load_config(suggested_preset()))
    preset = gr.Dropdown(
        [(f"{name} · {preset_description(name)}", name) for name in preset_names()],
        value=suggested_preset(),
        label="Preset",
        info=f"Fills in every setting. This machine ({describe_hardware()}) suits {suggested_preset()}.",
        filterable=False,
    )
    form.lay_out_essentials()
    start = gr.Button("Start training", variant="primary", size="lg")
    refusal = gr.HTML(elem_id="refusal")
    form.lay_out_the_rest()

    def apply_preset(name: str) -> dict[Any, Any]:
        return form.filled_with(load_config(name)) | {refusal: ""}

    def start_run(values: dict[Any, Any]) -> dict[Any, Any]:
        try:
            run = context.store.create(form.read(values))
        except ConfigError as error:
            return form.marked_with(error.problems) | {refusal: note(f"Not started.\n{error}", "bad")}
        return form.marked_with({}) | {
            refusal: "",
            context.selected: gr.update(choices=run_choices(context.store), value=run.id, label="Run"),
            context.tabs: gr.update(selected="Monitor"),
        }

    preset.change(apply_preset, preset, [*form.outputs, refusal], **context.QUIET)
    start.click(start_run, form.inputs, [*form.outputs, refusal, context.selected, context.tabs], **context.QUIET)
