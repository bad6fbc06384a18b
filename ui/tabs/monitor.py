"""Monitor: the selected run's status, curves, evaluation and newest groups, live."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from engine.errors import LabError
from engine.evaluation.result import stored_evaluation
from engine.runs.curves import charts_of
from engine.runs.log_tail import newest_rollouts
from engine.runs.run import Run
from engine.runs.status import ACTIVE, RESUMABLE
from ui.charts import charts_component, charts_value
from ui.context import Context
from ui.markup import note
from ui.run_views import evaluation_view, groups_view, status_view

REFRESH_SECONDS = 2


def build(context: Context, tab: gr.Tab) -> None:
    with gr.Row():
        status_card = gr.HTML(scale=6, elem_id="status")
        stop = gr.Button("Stop", variant="stop", visible=False, scale=0, min_width=110)
        resume = gr.Button("Resume", variant="primary", visible=False, scale=0, min_width=110)
    verdict = gr.HTML(elem_id="verdict")
    charts = charts_component()
    groups = gr.HTML(elem_id="groups")
    drawn = gr.State()  # what this browser already shows
    timer = gr.Timer(REFRESH_SECONDS)
    outputs = [status_card, stop, resume, verdict, charts, groups, drawn]

    def refresh(run_id: str | None, already_drawn: Any) -> dict[Any, Any]:
        run = context.find(run_id)
        if run is None:
            empty = note("No run yet. Start one in Train, and its curves appear here.")
            hidden = {button: gr.update(visible=False) for button in (stop, resume)}
            return hidden | {status_card: empty, verdict: "", charts: "[]", groups: "", drawn: None}
        status, evaluation = run.status(), stored_evaluation(run)
        queue = context.store.queue() if status.state == "queued" else []
        updates = {
            status_card: status_view(run, status, queue.index(run) if run in queue else 0),
            stop: gr.update(visible=status.state in ACTIVE),
            resume: gr.update(visible=status.state in RESUMABLE),
        }
        version = (run.id, status.state, status.progress.phase, status.progress.done, evaluation)
        if version == already_drawn:
            return updates
        newest = newest_rollouts(run)
        return updates | {
            verdict: evaluation_view(evaluation) if evaluation else "",
            charts: charts_value(charts_of(run), run.id),
            groups: groups_view(newest, list(run.config.weights)) if newest else "",
            drawn: version,
        }

    def acting(action: Callable[[Run], None]) -> Callable[[str], dict[Any, Any]]:
        def act(run_id: str) -> dict[Any, Any]:
            try:
                action(context.store.get(run_id))
            except LabError:
                gr.Warning("The run has changed in the meantime.")
            return refresh(run_id, None)

        return act

    timer.tick(refresh, [context.selected, drawn], outputs, **context.QUIET)
    gr.on(
        [tab.select, context.selected.change],
        lambda run_id: refresh(run_id, None),
        context.selected,
        outputs,
        trigger_mode="always_last",
        **context.QUIET,
    )
    stop.click(acting(Run.stop), context.selected, outputs, **context.QUIET)
    resume.click(acting(Run.resume), context.selected, outputs, **context.QUIET)
