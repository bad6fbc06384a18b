"""The page: a header with the selected run, and the tabs."""

from functools import partial
from typing import Any

import gradio as gr

from engine.inference.client import Inference
from engine.runs.store import RunStore
from ui.context import Context, run_choices
from ui.tabs import chat, monitor, play, publish, train

TABS = {"Train": train, "Monitor": monitor, "Chat": chat, "Play": play, "Publish": publish}
HEADING = "<h1>GRPO Lab</h1><p>RL-tune a small model, and learn whether it really improved.</p>"


def build_page(store: RunStore, inference: Inference) -> gr.Blocks:
    with gr.Blocks(title="GRPO Lab", analytics_enabled=False) as page:
        with gr.Row(elem_id="header"):
            gr.HTML(HEADING, scale=1, min_width=320)
            selected = gr.Dropdown([], label="Run", allow_custom_value=True, interactive=True, scale=1, elem_id="run")
        open_tab = gr.State()  # outside the Tabs, which would count it as a tab
        with gr.Tabs() as tabs:
            context = Context(store, inference, tabs, selected, open_tab)
            for label, module in TABS.items():
                with gr.Tab(label, id=label) as tab:
                    module.build(context, tab)
                tab.select(partial(str, label), outputs=context.open_tab, **context.QUIET)

        def open_page() -> tuple[Any, Any]:
            choices, queue = run_choices(store), store.queue()
            shown = queue[0].id if queue else next(iter(choices), None)
            runs = gr.update(choices=choices, value=shown, label="Run" if choices else "Run (none yet)")
            return runs, gr.update(selected="Monitor") if queue else gr.skip()

        page.load(open_page, outputs=[selected, tabs], **context.QUIET)
        # Runs also come from the command line and other browsers.
        selected.focus(lambda: gr.update(choices=run_choices(store)), outputs=selected, **context.QUIET)
    return page
