"""The owners' page, with every tab."""

from typing import Any

import gradio as gr

from grpo_lab.inference.client import Inference
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.api import add_endpoints
from grpo_lab_ui.web.context import Page, lay_out, run_choices
from grpo_lab_ui.web.selection import leave_runs_that_go
from grpo_lab_ui.web.tabs import chat, evaluate, monitor, play, predict, publish, runs, train
from grpo_lab_ui.web.visitors.identity import has_sign_in

TABS = {
    "Train": train.build,
    "Monitor": monitor.build,
    "Evaluate": evaluate.build,
    "Chat": chat.build,
    "Play": play.build,
    "Predict": predict.build,
    "Publish": publish.build,
    "Runs": runs.build,
}
KEEP_IN_ADDRESS = """(value) => {
  const address = new URL(location);
  address.searchParams.set("%s", value ?? "");
  history.replaceState(null, "", address);
}"""


def build_page(store: RunStore, inference: Inference) -> gr.Blocks:
    # Gradio adds the sign-in's routes to a page that holds this button. Made outside the page, it gets no handler:
    # its own fails for anyone who belongs to an organisation.
    sign_in = gr.LoginButton(visible=False, icon=None, render=False)
    with Page() as page:
        if has_sign_in():
            sign_in.render()
        add_endpoints(store, inference)  # first, as a handler of the same name would take theirs
        context = lay_out(TABS, store, inference)
        leave_runs_that_go(context)

        def open_page(request: gr.Request) -> tuple[Any, Any]:
            """At the run and the tab that the address names, or else at what is in progress."""
            queue, choices, asked = store.queue(), run_choices(store), dict(request.query_params)
            ids = [run_id for _, run_id in choices]
            shown, tab = asked.get("run"), asked.get("tab")
            if shown not in ids:
                shown = queue[0].id if queue else next(iter(ids), None)
            if tab not in TABS:
                tab = "Monitor" if queue else None
            listing = gr.update(choices=choices, value=shown, label="Run" if choices else "Run (none yet)")
            return listing, gr.update(selected=tab) if tab else gr.skip()

        page.load(open_page, outputs=[context.selected, context.tabs], **context.QUIET)
        for key, source in {"run": context.selected, "tab": context.open_tab}.items():
            source.change(None, source, js=KEEP_IN_ADDRESS % key)
    page.inference = inference  # on a Space, the visitors' page shares it
    return page
