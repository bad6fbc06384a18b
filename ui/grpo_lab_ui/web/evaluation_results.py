"""A run's stored evaluations: choosing one, looking inside it, and downloading it."""

from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError
from grpo_lab.evaluation.breakdown import column_names
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import read_rows, stored_evaluations
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.downloads import download_button
from grpo_lab_ui.web.evaluation_views import changes_view, evaluation_view, slices_view
from grpo_lab_ui.web.markup import tag
from grpo_lab_ui.web.report import PAGE, ROWS, write_report

NO_SLICES = "(nothing)"


class EvaluationResults:
    def __init__(self, context: Context) -> None:
        self.context = context
        choice = partial(gr.Dropdown, [], allow_custom_value=True)
        with gr.Column(visible=False) as self.panel:
            self.which = choice(label="Result")
            self.view = gr.HTML(elem_id="evaluation")
            with gr.Row() as self.pickers:
                self.rival, self.column = choice(label="Look closer, against"), choice(label="Slice by")
            self.closer = gr.HTML(elem_id="closer")
            inputs = {context.selected, self.which, self.rival, self.column}
            with gr.Row():
                download_button("Download the report (HTML)", partial(self._report, PAGE), inputs)
                download_button("Download the rows (CSV)", partial(self._report, ROWS), inputs)
        self.outputs = [self.panel, self.which, self.view, self.pickers, self.rival, self.column, self.closer]

        def show(values: dict[Any, Any]) -> dict[Any, Any]:
            run = context.find(values[context.selected])
            return self.of(run, values[self.which], values[self.rival], values[self.column])

        triggers = [each.input for each in (self.which, self.rival, self.column)]
        gr.on(triggers, show, inputs, self.outputs, trigger_mode="always_last", **context.QUIET)

    def of(
        self, run: Run | None, file: str | None = None, rival: str | None = None, column: str | None = None
    ) -> dict[Any, Any]:
        """The newest evaluation, its reference and no slices stand in for whatever is not given or not there."""
        stored = stored_evaluations(run) if run else {}
        if not (run and stored):
            return {self.panel: gr.update(visible=False)}
        file = file if file in stored else next(iter(stored))
        evaluation = stored[file]
        rival = rival if rival in evaluation.trained_vs else evaluation.reference
        rows = read_rows(run, evaluation, [evaluation.judged, rival]) if evaluation.paired else None
        columns = column_names(rows) if rows else []
        closer = [slices_view(rows, column, evaluation.judged, rival)] if rows and column in columns else []
        closer += [changes_view(rows, evaluation.judged, rival)] if rows else []
        return {
            self.panel: gr.update(visible=True),
            self.which: gr.update(choices=[(_title(each), name) for name, each in stored.items()], value=file),
            self.view: evaluation_view(evaluation),
            self.pickers: gr.update(visible=rows is not None),
            self.rival: gr.update(choices=list(evaluation.trained_vs), value=rival),
            self.column: gr.update(choices=[NO_SLICES, *columns], value=column if column in columns else NO_SLICES),
            self.closer: tag("div", *closer, css="stack"),
        }

    def _report(self, name: str, values: dict[Any, Any], folder: Path) -> Path:
        run = self.context.store.get(values[self.context.selected] or "")
        if (evaluation := stored_evaluations(run).get(values[self.which])) is None:
            raise InputError("That evaluation is no longer there.")
        write_report(run, evaluation, folder, [] if values[self.column] == NO_SLICES else [values[self.column]])
        return (folder / name).rename(folder / f"{run.id}-{name}")


def _title(evaluation: Evaluation) -> str:
    rivals = [evaluation.reference, *(name for name in evaluation.trained_vs if name != evaluation.reference)]
    who = f"{evaluation.judged} against {', '.join(rivals[:3])}{'…' * (len(rivals) > 3)}"
    changes = [f"{key} = {value}" for key, value in evaluation.changes.items()]
    return " · ".join([f"Step {evaluation.step}", who, *changes, *(f"and {name}" for name in evaluation.other_tasks)])
