"""Train: try a demo, or bring a file or an environment; read the plan; start.

The form is one value and one component. Hundreds of Gradio fields would each hold a part of that value, and their
listeners would answer in any order.
"""

import json
from typing import Any

import gradio as gr

from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.form.handler import TrainForm
from grpo_lab_ui.web.form.view import FILES


def build(context: Context, tab: gr.Tab) -> None:
    form = TrainForm(context.store, context.inference)

    def answer(request: dict[str, Any]) -> dict[str, Any]:
        return form.answer(request)

    def ask_to_clone(request: tuple[str, dict[str, Any], str]) -> str:
        run_id, changes, nonce = request
        return json.dumps({"name": "clone", "key": run_id or "", "value": changes, "nonce": nonce})

    def show_started(event: gr.EventData) -> tuple[Any, Any]:
        first, *others = event.runs
        listing = gr.update(choices=run_choices(context.store), value=first, label="Run")
        return listing, gr.update(selected="Runs" if others else "Monitor")

    component = gr.HTML(
        "",  # an action that another tab asks for
        html_template="<style>${styles}</style>",
        styles=_read("form.css"),
        js_on_load=_read("morph.js") + _read("form.js"),
        server_functions=[answer],
        apply_default_css=False,
        elem_id="train-form",
    )
    component.started(show_started, outputs=[context.selected, context.tabs], **context.QUIET)
    context.cloning.change(ask_to_clone, context.cloning, component, **context.QUIET)


def _read(name: str) -> str:
    return (FILES / name).read_text(encoding="utf-8")
