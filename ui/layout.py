"""What the owners' and the visitors' pages share: a header with the selected run, and tabs that follow it."""

from functools import partial
from types import ModuleType

import gradio as gr

from engine.inference.client import Inference
from engine.runs.store import RunStore
from ui.context import Context, run_choices
from ui.visitors.identity import has_sign_in

HEADING = "<h1>GRPO Lab</h1><p>RL-tune a small model, and learn whether it really improved.</p>"


def lay_out(
    modules: dict[str, ModuleType], store: RunStore, inference: Inference, for_visitors: bool = False
) -> Context:
    with gr.Row(elem_id="header"):
        gr.HTML(HEADING, scale=1, min_width=320)
        selected = gr.Dropdown([], label="Run", allow_custom_value=True, interactive=True, scale=1, elem_id="run")
        if has_sign_in() and not for_visitors:
            gr.Button("Sign out", link="/logout", size="sm", scale=0, min_width=90)
    open_tab, cloning = gr.State(), gr.State()  # outside the Tabs, which would count them as tabs
    with gr.Tabs() as tabs:
        context = Context(store, inference, tabs, selected, open_tab, cloning, for_visitors)
        for label, module in modules.items():
            with gr.Tab(label, id=label) as tab:
                module.build(context, tab)
            tab.select(partial(str, label), outputs=context.open_tab, **context.QUIET)
    # Runs also come from the command line and other browsers.
    selected.focus(lambda: gr.update(choices=run_choices(store)), outputs=selected, **context.QUIET)
    return context
