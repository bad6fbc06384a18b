"""Train: pick a preset, change what you like, start."""

from typing import Any

import gradio as gr

from engine.config import parse_config
from engine.config_files import flatten, load_config, preset_description, preset_names
from engine.errors import LabError
from engine.hardware import describe_hardware, suggested_preset
from ui.context import Context, run_choices
from ui.form.bench import Bench
from ui.form.preview import PreviewPanel
from ui.form.settings_form import SECTIONS, SettingsForm
from ui.markup import note


def build(context: Context, tab: gr.Tab) -> None:
    form = SettingsForm(context, load_config(suggested_preset()))
    preset = gr.Dropdown(
        [(f"{name} · {preset_description(name)}", name) for name in preset_names()],
        value=suggested_preset(),
        label="Preset",
        info=f"Fills in every setting. This machine ({describe_hardware()}) suits {suggested_preset()}.",
        filterable=False,
    )
    form.lay_out_essentials()
    with gr.Accordion("Task: a built-in one, or your own data or environment", open=False) as fold:
        form.lay_out_task(fold)
        preview = PreviewPanel(context, form)
    with gr.Accordion("Reward layers and bench", open=False) as fold:
        form.lay_out_layers(fold)
        bench = Bench(context, form)
    start = gr.Button("Start training", variant="primary", size="lg")
    refusal = gr.HTML(elem_id="refusal")
    form.lay_out_the_rest()
    cleared = {refusal: "", preview.view: "", bench.view: "", form.own_layers.declared: {}}

    def apply_preset(name: str) -> dict[Any, Any]:
        return form.filled_with(load_config(name)) | cleared

    def change_task(values: dict[Any, Any]) -> dict[Any, Any]:
        """A preset's recipe suits its own task. What the person has not changed goes back to the defaults."""
        config = load_config(values[preset])
        recipe = flatten(config.model_dump())
        defaults = flatten(parse_config({"model": config.model, "env": config.env}).model_dump())
        before, after = (defaults, recipe) if values[form.env_choice] == config.env.name else (recipe, defaults)
        return cleared | {
            field.component: after[field.key]
            for field in form.fields
            if field.key.partition(".")[0] in SECTIONS
            and values[field.component] in (before[field.key], str(before[field.key]))
        }

    def start_run(values: dict[Any, Any]) -> dict[Any, Any]:
        try:
            run = context.store.create(form.read(values))
        except LabError as error:
            return form.refusing(error, values) | {refusal: note(f"Not started.\n{error}", "bad")}
        return form.marked_with({}, values) | {
            refusal: "",
            context.selected: gr.update(choices=run_choices(context.store), value=run.id, label="Run"),
            context.tabs: gr.update(selected="Monitor"),
        }

    outputs = [*form.outputs, refusal, preview.view, bench.view]
    preset.change(apply_preset, preset, outputs, **context.QUIET)
    form.env_choice.select(change_task, form.inputs | {preset}, outputs, **context.QUIET)
    start.click(start_run, form.inputs, [*outputs, context.selected, context.tabs], **context.QUIET)
    preview.connect()
    bench.connect()
