"""Train: pick a preset, change what you like, start."""

from typing import Any

import gradio as gr

from grpo_lab.config.loading import load_config, override, preset_description, preset_names, settings_of
from grpo_lab.config.run_config import parse_config
from grpo_lab.core.errors import LabError
from grpo_lab.core.hardware import describe_hardware, suggested_preset
from grpo_lab.diagnosis.findings import as_overrides
from grpo_lab.runs.sweeps import sweep
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.form.bench import Bench
from grpo_lab_ui.web.form.check import CheckPanel
from grpo_lab_ui.web.form.preview import PreviewPanel
from grpo_lab_ui.web.form.settings_form import SECTIONS, SettingsForm
from grpo_lab_ui.web.form.several import Several
from grpo_lab_ui.web.markup import note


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
    with gr.Row():
        check_button = gr.Button("Check first: will it learn?", size="lg", scale=1)
        start = gr.Button("Start training", variant="primary", size="lg", scale=2)
    refusal = gr.HTML(elem_id="refusal")
    check = CheckPanel(context, form, check_button)
    form.lay_out_the_rest()
    several = Several(sorted({field.key for field in form.fields} - {"rewards", "env.name", "seed"}))

    def cleared() -> dict[Any, Any]:
        own = form.own_layers
        return check.cleared | {refusal: "", preview.view: "", bench.view: "", own.declared: {}, own.cloned: {}}

    def apply_preset(name: str) -> dict[Any, Any]:
        return form.filled_with(load_config(name)) | cleared()

    def clone(request: tuple[str, dict[str, Any], str]) -> dict[Any, Any]:
        run_id, changes, _ = request
        try:
            run = context.store.get(run_id or "")
            config = override(run.config, as_overrides(changes))
        except LabError as error:
            return {refusal: note(str(error), "bad")}
        changed = f", with {', '.join(as_overrides(changes))}" if changes else ""
        origin = note(f"The form now holds the settings of {run.label()}{changed}. Edit them, or start.", "plain")
        return cleared() | form.filled_with(config) | form.own_layers.filled_with(config) | {refusal: origin}

    def change_task(values: dict[Any, Any]) -> dict[Any, Any]:
        """A preset's recipe suits its own task. What the person has not changed goes back to the defaults."""
        config = load_config(values[preset])
        recipe = settings_of(config)
        defaults = settings_of(parse_config({"model": config.model, "env": config.env}))
        before, after = (defaults, recipe) if values[form.env_choice] == config.env.name else (recipe, defaults)
        stages = form.stages.filled_with(after["stages"]) if before["stages"] != after["stages"] else {}
        return (
            cleared()
            | stages
            | {
                field.component: after[field.key]
                for field in form.fields
                if field.key.partition(".")[0] in SECTIONS
                and values[field.component] in (before[field.key], str(before[field.key]))
            }
        )

    def start_run(values: dict[Any, Any]) -> dict[Any, Any]:
        try:
            run, *others = context.store.create_all(sweep(form.read(values), several.read(values)))
        except LabError as error:
            return form.refusing(error, values) | {refusal: note(f"Not started.\n{error}", "bad")}
        return (
            form.marked_with({}, values)
            | several.cleared
            | {
                refusal: "",
                context.selected: gr.update(choices=run_choices(context.store), value=run.id, label="Run"),
                context.tabs: gr.update(selected="Runs" if others else "Monitor"),
            }
        )

    outputs = [*form.outputs, refusal, preview.view, bench.view, *check.cleared]
    preset.change(apply_preset, preset, outputs, **context.QUIET)
    form.env_choice.select(change_task, form.inputs | {preset}, outputs, **context.QUIET)
    start.click(
        start_run,
        form.inputs | several.inputs,
        [*outputs, *several.cleared, context.selected, context.tabs],
        **context.QUIET,
    )
    context.cloning.change(clone, context.cloning, outputs, **context.QUIET)
    check.connect()
    preview.connect()
    bench.connect()
