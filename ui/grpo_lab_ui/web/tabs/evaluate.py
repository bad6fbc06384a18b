"""Evaluate: any policies on the same held-out problems, and a closer look at where they differ."""

import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.config.loading import preset_names, settings_of
from grpo_lab.config.sections import Eval, Sampling
from grpo_lab.core.errors import InputError, LabError
from grpo_lab.evaluation.breakdown import column_names
from grpo_lab.evaluation.comparison import Comparison, with_changes
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import read_rows, reusable_evaluation, stored_evaluations
from grpo_lab.inference.messages import EvaluateRequest, PlayersRequest
from grpo_lab.runs.choices import checkpoint_names
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.downloads import download_button
from grpo_lab_ui.web.evaluation_views import changes_view, evaluation_view, slices_view
from grpo_lab_ui.web.form.fields import add_fields, specs_of
from grpo_lab_ui.web.markup import note, tag
from grpo_lab_ui.web.report import PAGE, ROWS, write_report

NO_SLICES = "(nothing)"
UP_FRONT = ("eval.episodes", "eval.samples", "eval.greedy", "eval.split")
FOLDED = (
    *("sampling.temperature", "sampling.top_p", "sampling.top_k", "sampling.max_completion_length"),
    *("sampling.min_p", "sampling.repetition_penalty"),
    *("eval.mode", "eval.seed", "eval.success_layer"),
)


def build(context: Context, tab: gr.Tab) -> None:
    with gr.Column(visible=False) as controls:
        with gr.Row(elem_classes="fields"):
            info = "A checkpoint, another run or a scripted policy. For a Hub adapter, type adapter:owner/name."
            judged = gr.Dropdown([], label="Judge", info=info, allow_custom_value=True, scale=1)
            info = "Any number; the verdict is against the first. Empty is start, base and every scripted policy."
            against = gr.Dropdown([], label="Against", info=info, multiselect=True, allow_custom_value=True, scale=1)
        specs = specs_of(Eval, "eval.") | specs_of(Sampling, "sampling.")
        fields = add_fields({key: specs[key] for key in UP_FRONT}, {}, (), id_prefix="evaluate")
        with gr.Accordion("Decoding, and other tasks to catch regressions", open=False):
            fields += add_fields({key: specs[key] for key in FOLDED}, {}, (), id_prefix="evaluate")
            info = "Presets, other runs’ tasks or TOML files, on which the same models are compared too."
            tasks = gr.Dropdown([], label="Other tasks", info=info, multiselect=True, allow_custom_value=True)
        with gr.Row():
            start = gr.Button("Evaluate", variant="primary", size="lg", scale=5)
            cancel = gr.Button("Cancel", size="lg", visible=False)
    status = gr.HTML(elem_id="evaluating")
    results = EvaluationResults(context)
    followed = gr.State()  # the run whose settings the fields hold
    done = gr.State()  # the run and the file of the last result asked for, with something new each time

    def open_on(run_id: str | None, earlier: str | None, last: tuple[str, str, str] | None) -> dict[Any, Any]:
        if (run := context.find(run_id)) is None:
            empty = note("No run yet. Train one, then compare it here with its start, other runs and baselines.")
            return results.of(None) | {controls: gr.update(visible=False), status: empty, followed: None}
        updates = {controls: gr.update(visible=True), followed: run.id}
        if run.id != earlier:
            own = settings_of(run.config) | ({} if run.config.eval.episodes else {"eval.episodes": Eval().episodes})
            updates |= {field.component: own[field.key] for field in fields}
            updates |= {judged: run.config.default_checkpoint, against: [], tasks: [], status: ""}
        return updates | results.of(run, last[1] if last and last[0] == run.id else None)

    def offer(run_id: str | None) -> Iterator[list[Any]]:
        """The scripted policies come second, as listing them may have to load the task."""
        if (run := context.find(run_id)) is None:
            yield [gr.skip()] * 3
            return
        others = [choice for choice in run_choices(context.store) if choice[1] != run.id]
        sources = gr.update(choices=[*preset_names(), *others])
        policies = [*checkpoint_names(run), *others]
        yield [gr.update(choices=policies), gr.update(choices=policies), sources]
        try:
            scripted, _ = next(context.inference.stream(PlayersRequest(run.config)))
        except LabError:
            return  # Evaluate says why, if it is pressed
        policies = [*checkpoint_names(run), *scripted, *others]
        yield [gr.update(choices=policies), gr.update(choices=policies), gr.skip()]

    def idle() -> dict[Any, Any]:
        return {start: gr.update(interactive=True), cancel: gr.update(visible=False), status: ""}

    def evaluate(values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        yield {start: gr.update(interactive=False), cancel: gr.update(visible=True), status: note("Loading…", "plain")}
        try:
            run = context.store.get(values[context.selected] or "")
            given = {field.key: values[field.component] for field in fields}
            config = with_changes(run, [f"{key}={'' if value is None else value}" for key, value in given.items()])
            who = (values[judged] or "", tuple(values[against] or ()))
            comparison = Comparison(run, config, *who, tuple(values[tasks] or ()))
            if not reusable_evaluation(comparison):
                for count, passes in context.inference.stream(EvaluateRequest(comparison)):
                    yield {status: note(f"Evaluating: {count} of {passes} passes over the problems.", "plain")}
            yield idle() | {done: (run.id, comparison.result_file.name, secrets.token_hex(8))}
        except LabError as error:
            yield idle() | {status: note(str(error), "bad")}

    quiet, lists = context.QUIET, [judged, against, tasks]
    settings = [field.component for field in fields]
    outputs = [controls, status, followed, *lists, *settings, *results.outputs]
    opened = context.refreshes[tab.label].listen(open_on, [context.selected, followed, done], outputs, [done.change])
    opened.then(offer, context.selected, lists, trigger_mode="always_last", **quiet)
    buttons = [start, cancel, status]
    running = start.click(evaluate, {context.selected, *lists, *settings}, [*buttons, done], **quiet)
    cancel.click(idle, outputs=buttons, cancels=running, **quiet)


class EvaluationResults:
    """A run's stored evaluations: choosing one, looking inside it, and downloading it."""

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
        closer = []
        if rows:
            if column in columns:
                closer.append(slices_view(rows, column, evaluation.judged, rival))
            closer.append(changes_view(rows, evaluation.judged, rival))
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
        evaluation = stored_evaluations(run).get(values[self.which])
        if evaluation is None:
            raise InputError("That evaluation is no longer there.")
        write_report(run, evaluation, folder, [] if values[self.column] == NO_SLICES else [values[self.column]])
        return (folder / name).rename(folder / f"{run.id}-{name}")


def _title(evaluation: Evaluation) -> str:
    rivals = [evaluation.reference, *(name for name in evaluation.trained_vs if name != evaluation.reference)]
    who = f"{evaluation.judged} against {', '.join(rivals[:3])}{'…' * (len(rivals) > 3)}"
    changes = [f"{key} = {value}" for key, value in evaluation.changes.items()]
    return " · ".join([f"Step {evaluation.step}", who, *changes, *(f"and {name}" for name in evaluation.other_tasks)])
