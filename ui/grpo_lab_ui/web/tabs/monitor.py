"""Monitor: the selected run's status, findings, curves, verdict and rollouts, live."""

from collections.abc import Callable
from functools import partial

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.diagnosis.findings import findings_of
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.extending import extend_run
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import ACTIVE, RESUMABLE
from grpo_lab_ui.web.charts import charts_component, charts_value
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.evaluation_views import summary_view
from grpo_lab_ui.web.markup import note
from grpo_lab_ui.web.reply_samples import samples_view
from grpo_lab_ui.web.rollout_browser import RolloutBrowser
from grpo_lab_ui.web.run_scope import RunScope, Values, problem_note
from grpo_lab_ui.web.run_views import findings_view, status_view
from grpo_lab_ui.web.selection import named_run

REFRESH_SECONDS = 2
NO_CURVES_YET = note("Curves and replies appear here after the first step.")


def build(context: Context, tab: gr.Tab) -> None:
    _Monitor(context, tab).listen()


class _Monitor:
    def __init__(self, context: Context, tab: gr.Tab) -> None:
        self.context = context
        with gr.Row(elem_classes="status-row"):
            self.status = gr.HTML(note("Loading…"), scale=6, elem_id="status")
            self.stop = gr.Button("Stop", variant="stop", visible=False, scale=0, min_width=110)
            self.resume = gr.Button("Resume", variant="primary", visible=False, scale=0, min_width=110)
            self.edit = gr.Button("Clone and edit", visible=False, scale=0, min_width=170)
        with gr.Accordion("Train it further", open=False, visible=False) as self.further, gr.Row():
            self.amount = gr.Number(100, label="How much more GRPO", min_width=150)
            self.unit = gr.Radio(["steps", "minutes"], value="steps", label="Counted in", min_width=220)
            self.extend = gr.Button("Train more", variant="primary", elem_classes="beside-field")
        self.problem = gr.HTML(elem_id="monitor-problem")
        self.findings = gr.HTML(elem_id="findings")
        self.clone_fixed = gr.Button("Clone this run with those settings", visible=False)
        self.verdict = gr.HTML(elem_id="verdict")
        self.samples = gr.HTML(elem_id="samples")
        self.charts = charts_component("charts")
        self.drawn = gr.State()  # what this browser already shows
        self.rollouts = RolloutBrowser(context)
        self.scope = RunScope(context, tab, self.problem)

    def listen(self) -> None:
        context, scope = self.context, self.scope
        scope.refresh.trigger_every(REFRESH_SECONDS)
        scope.draw(self._draw, [self.drawn])
        scope.on([self.stop.click], partial(self._act, Run.stop), [])
        scope.on([self.resume.click], partial(self._act, Run.resume), [])
        scope.on([self.extend.click], self._extend, [self.amount, self.unit])
        self.rollouts.listen(scope, self.drawn)
        cloned = [context.cloning, context.tabs]
        self.edit.click(lambda run_id: context.clone(run_id, {}), context.selected, cloned, **context.QUIET)
        self.clone_fixed.click(self._clone_with_remedies, context.selected, cloned, **context.QUIET)

    def _draw(self, values: Values) -> Values:
        try:
            run = named_run(self.context, values[self.context.selected])
            if run:
                return self._draw_run(run, values[self.drawn])
        except LabError as error:
            return self.scope.cleared() | {self.status: problem_note(error)}
        if self.context.store.runs():
            return {self.status: note("Choose a run at the top.")}
        return {self.status: note("No run yet. Start one in Train, and its curves appear here.")}

    def _draw_run(self, run: Run, drawn: object) -> Values:
        status, evaluation = run.status(), stored_evaluation(run)
        queue = self.context.store.queue() if status.state == "queued" else []
        updates = {self.status: status_view(run, status, queue.index(run) if run in queue else 0)}
        checks = [read_columns(log).rows for log in (run.validation_log, run.warm_start_validation_log)]
        version = (run.id, status.state, status.progress.phase, status.progress.done, *checks, evaluation is None)
        if version == drawn:
            return updates
        if drawn is None:
            updates |= self.rollouts.opening_on(run)
        found, charts = findings_of(run), charts_of(run)
        return updates | {
            self.stop: gr.update(visible=status.state in ACTIVE),
            self.resume: gr.update(visible=status.state in RESUMABLE),
            self.edit: gr.update(visible=status.state == "failed"),
            self.further: gr.update(visible=status.state == "finished"),
            self.findings: findings_view(found),
            self.clone_fixed: gr.update(visible=any(finding.changes for finding in found)),
            self.verdict: summary_view(evaluation) if evaluation else "",
            self.samples: NO_CURVES_YET if status.state in ACTIVE and not charts else samples_view(run),
            self.charts: charts_value(charts, run.id),
            self.rollouts.panel: gr.update(visible=run.steps_done() > 0),
            self.drawn: version,
        }

    def _act(self, action: Callable[[Run], object], values: Values) -> Values:
        action(self.context.store.get(values[self.context.selected] or ""))
        return self.scope.refresh.trigger() | {self.problem: ""}

    def _extend(self, values: Values) -> Values:
        amount = values[self.amount]
        if values[self.unit] == "minutes":
            return self._act(partial(extend_run, minutes=amount), values)
        if amount is None or amount != int(amount):
            raise InputError("Give a whole number of steps.")
        return self._act(partial(extend_run, steps=int(amount)), values)

    def _clone_with_remedies(self, run_id: str) -> Values:
        run = self.context.find(run_id)
        changes: dict[str, object] = {}
        for finding in findings_of(run) if run else []:
            changes |= finding.changes
        return self.context.clone(run_id, changes)
