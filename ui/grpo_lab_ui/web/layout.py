"""What the owners' and the visitors' pages share: a header with the selected run, and tabs that follow it."""

from types import ModuleType
from typing import Any

import gradio as gr

from grpo_lab.inference.client import Inference
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import phase_and_count
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.markup import Html, join, tag
from grpo_lab_ui.web.refresh import Refresh
from grpo_lab_ui.web.visitors.identity import has_sign_in

TAGLINE = "RL-tune a small model, and learn whether it really improved."
REFRESH_SECONDS = 5


class Page(gr.Blocks):
    def __init__(self) -> None:
        # Downloads can be whole models, so Gradio's cache is cleared of day-old files. A run keeps its own copies.
        super().__init__(title="GRPO Lab", analytics_enabled=False, delete_cache=(3600, 86400))

    def handle_streaming_diffs(self, *arguments: Any, final: bool, **keywords: Any) -> list[Any]:
        """Gradio repeats a generator's last update when it ends, which would undo whatever happened in between."""
        updates = super().handle_streaming_diffs(*arguments, final=final, **keywords)
        return [gr.skip() for _ in updates] if final else updates


def lay_out(
    modules: dict[str, ModuleType], store: RunStore, inference: Inference, for_visitors: bool = False
) -> Context:
    with gr.Row(elem_id="header"):
        heading = gr.HTML(_heading([]), scale=1)
        selected = gr.Dropdown([], label="Run", allow_custom_value=True, interactive=True, scale=1, elem_id="run")
        if has_sign_in() and not for_visitors:
            gr.Button("Sign out", link="/logout", size="sm", scale=0, min_width=90)
    # Outside the Tabs, which would count them as tabs.
    open_tab, cloning = gr.Textbox(next(iter(modules)), label="Open tab", visible="hidden"), gr.State()
    refreshes = {label: Refresh(label, open_tab) for label in modules}
    for refresh in refreshes.values():  # ahead of any listener that waits for the server
        refresh.give_on(selected.change)
    with gr.Tabs() as tabs:
        context = Context(store, inference, tabs, selected, open_tab, refreshes, cloning, for_visitors)
        for label, module in modules.items():
            with gr.Tab(label, id=label) as tab:
                tab.select(None, None, open_tab, js=f"() => {label!r}")
                refreshes[label].give_on(tab.select)
                module.build(context, tab)
    # Runs also come from the command line and other browsers.
    selected.focus(lambda: gr.update(choices=run_choices(store)), outputs=selected, **context.QUIET)
    if not for_visitors:
        # Any call also makes Gradio's client read an answer that came just as its last stream closed.
        gr.Timer(REFRESH_SECONDS).tick(lambda: _heading(store.queue()), outputs=heading, **context.QUIET)
    return context


def _heading(queue: list[Run]) -> Html:
    """Every tab shows that the machine is busy, and with what."""
    line = TAGLINE
    if queue:
        waiting = f" · {len(queue) - 1} more queued" if len(queue) > 1 else ""
        line = f"In progress · {phase_and_count(queue[0].status().progress)}{waiting}"
    return join(tag("h1", "GRPO Lab"), tag("p", line))
