"""Monitor: the selected run's status, findings, curves, verdict and rollouts, live."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from grpo_lab.core.errors import LabError
from grpo_lab.diagnosis.findings import findings_of
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import ACTIVE, RESUMABLE
from grpo_lab_ui.web.charts import charts_component, charts_value
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.evaluation_views import summary_view
from grpo_lab_ui.web.markup import note
from grpo_lab_ui.web.rollout_browser import RolloutBrowser
from grpo_lab_ui.web.run_views import findings_view, status_view

REFRESH_SECONDS = 2


def build(context: Context, tab: gr.Tab) -> None:
    with gr.Row():
        status_card = gr.HTML(note("Loading…"), scale=6, elem_id="status")
        stop = gr.Button("Stop", variant="stop", visible=False, scale=0, min_width=110)
        resume = gr.Button("Resume", variant="primary", visible=False, scale=0, min_width=110)
        edit = gr.Button("Clone and edit", visible=False, scale=0, min_width=170)
    findings = gr.HTML(elem_id="findings")
    clone_fixed = gr.Button("Clone this run with those settings", visible=False)
    verdict = gr.HTML(elem_id="verdict")
    charts = charts_component("charts")
    drawn = gr.State()  # what this browser already shows
    rollouts = RolloutBrowser(context, drawn)
    refresh = context.refreshes[tab.label]
    outputs = [status_card, stop, resume, edit, findings, clone_fixed, verdict, charts, rollouts.panel, drawn]

    def redraw(run_id: str | None, already_drawn: Any) -> dict[Any, Any]:
        run = context.find(run_id)
        if not run_id and context.store.runs():  # the page has not chosen one yet
            return only(note("Loading…"))
        if run is None:
            missing = f"There is no run {run_id}. Choose one at the top."
            return only(note(missing if run_id else "No run yet. Start one in Train, and its curves appear here."))
        try:
            return draw(run, already_drawn)
        except LabError as error:
            return only(note(str(error), "bad"))

    def only(message: str) -> dict[Any, Any]:
        hidden = {each: gr.update(visible=False) for each in (stop, resume, edit, clone_fixed, rollouts.panel)}
        return hidden | {status_card: message, findings: "", verdict: "", charts: "[]", drawn: None}

    def draw(run: Run, already_drawn: Any) -> dict[Any, Any]:
        status, evaluation = run.status(), stored_evaluation(run)
        queue = context.store.queue() if status.state == "queued" else []
        updates = {
            status_card: status_view(run, status, queue.index(run) if run in queue else 0),
            stop: gr.update(visible=status.state in ACTIVE),
            resume: gr.update(visible=status.state in RESUMABLE),
            edit: gr.update(visible=status.state == "failed"),
        }
        progress = (status.progress.phase, status.progress.done, read_columns(run.validation_log).rows)
        version = (run.id, status.state, *progress, evaluation is None)
        if version == already_drawn:
            return updates
        found = findings_of(run)
        return updates | {
            findings: findings_view(found),
            clone_fixed: gr.update(visible=bool(found)),
            verdict: summary_view(evaluation) if evaluation else "",
            charts: charts_value(charts_of(run), run.id),
            rollouts.panel: gr.update(visible=run.steps_done() > 0),
            drawn: version,
        }

    def acting(action: Callable[[Run], None]) -> Callable[[str], dict[Any, Any]]:
        def act(run_id: str) -> dict[Any, Any]:
            try:
                action(context.store.get(run_id))
            except LabError:
                gr.Warning("The run has changed in the meantime.")
            return refresh.trigger()

        return act

    def clone_with_remedies(run_id: str) -> dict[Any, Any]:
        run = context.find(run_id)
        found = findings_of(run) if run else []
        return context.clone(run_id, {key: value for finding in found for key, value in finding.changes.items()})

    refresh.trigger_every(REFRESH_SECONDS)
    refresh.listen(redraw, [context.selected, drawn], outputs)
    stop.click(acting(Run.stop), context.selected, refresh.signal, **context.QUIET)
    resume.click(acting(Run.resume), context.selected, refresh.signal, **context.QUIET)
    edit.click(
        lambda run_id: context.clone(run_id, {}), context.selected, [context.cloning, context.tabs], **context.QUIET
    )
    clone_fixed.click(clone_with_remedies, context.selected, [context.cloning, context.tabs], **context.QUIET)
