"""The owners' page, with every tab."""

from typing import Any

import gradio as gr

from engine.inference.client import Inference
from engine.runs.store import RunStore
from ui.api import add_endpoints
from ui.context import run_choices
from ui.layout import Page, lay_out
from ui.tabs import chat, evaluate, monitor, play, publish, runs, train
from ui.visitors.identity import has_sign_in

TABS = {
    "Train": train,
    "Monitor": monitor,
    "Evaluate": evaluate,
    "Chat": chat,
    "Play": play,
    "Publish": publish,
    "Runs": runs,
}


def build_page(store: RunStore, inference: Inference) -> gr.Blocks:
    # Gradio adds the sign-in's routes to a page that holds this button. Made outside the page, it gets no handler:
    # its own fails for anyone who belongs to an organisation.
    sign_in = gr.LoginButton(visible=False, icon=None, render=False)
    with Page() as page:
        if has_sign_in():
            sign_in.render()
        add_endpoints(store, inference)  # first, as a handler of the same name would take theirs
        context = lay_out(TABS, store, inference)

        def open_page() -> tuple[Any, Any]:
            choices, queue = run_choices(store), store.queue()
            shown = queue[0].id if queue else choices[0][1] if choices else None
            listing = gr.update(choices=choices, value=shown, label="Run" if choices else "Run (none yet)")
            return listing, gr.update(selected="Monitor") if queue else gr.skip()

        page.load(open_page, outputs=[context.selected, context.tabs], **context.QUIET)
    page.inference = inference  # on a Space, the visitors' page shares it
    return page
