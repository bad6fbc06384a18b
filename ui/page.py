"""The page: a header with the selected run, and the tabs."""

from functools import partial
from typing import Any

import gradio as gr

from engine.inference.client import Inference
from engine.runs.store import RunStore
from ui.context import Context, run_choices
from ui.tabs import chat, evaluate, monitor, play, publish, runs, train

TABS = {
    "Train": train,
    "Monitor": monitor,
    "Evaluate": evaluate,
    "Chat": chat,
    "Play": play,
    "Publish": publish,
    "Runs": runs,
}
HEADING = "<h1>GRPO Lab</h1><p>RL-tune a small model, and learn whether it really improved.</p>"


def build_page(store: RunStore, inference: Inference) -> gr.Blocks:
    with gr.Blocks(title="GRPO Lab", analytics_enabled=False) as page:
        with gr.Row(elem_id="header"):
            gr.HTML(HEADING, scale=1, min_width=320)
            selected = gr.Dropdown([], label="Run", allow_custom_value=True, interactive=True, scale=1, elem_id="run")
        open_tab, cloning = gr.State(), gr.State()  # outside the Tabs, which would count them as tabs
        with gr.Tabs() as tabs:
            context = Context(store, inference, tabs, selected, open_tab, cloning)
            for label, module in TABS.items():
                with gr.Tab(label, id=label) as tab:
                    module.build(context, tab)
                tab.select(partial(str, label), outputs=context.open_tab, **context.QUIET)

        def open_page() -> tuple[Any, Any]:
            choices, queue = run_choices(store), store.queue()
            shown = queue[0].id if queue else choices[0][1] if choices else None
            listing = gr.update(choices=choices, value=shown, label="Run" if choices else "Run (none yet)")
            return listing, gr.update(selected="Monitor") if queue else gr.skip()

        page.load(open_page, outputs=[selected, tabs], **context.QUIET)
        # Runs also come from the command line and other browsers.
        selected.focus(lambda: gr.update(choices=run_choices(store)), outputs=selected, **context.QUIET)
    return page
