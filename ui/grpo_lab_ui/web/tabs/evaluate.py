"""Evaluate: any policies on the same held-out problems, and a closer look at where they differ."""

import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from grpo_lab.config.loading import preset_names, settings_of
from grpo_lab.config.sections import Eval
from grpo_lab.core.errors import InputError, LabError
from grpo_lab.evaluation.api_model import API_PREFIX, KEY_VARIABLE
from grpo_lab.evaluation.breakdown import column_names
from grpo_lab.evaluation.comparison import ADAPTER_PREFIX, FEW_SHOT, MODEL_PREFIX, Comparison, with_changes
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import has_trained_since, read_rows, reusable_evaluation, stored_evaluations
from grpo_lab.inference.messages import EvaluateRequest, PlayersRequest
from grpo_lab.runs.choices import checkpoint_names
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.answer_views import answers_view
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.downloads import download_button
from grpo_lab_ui.web.evaluation_views import changes_view, earlier_note, evaluation_view, slices_view
from grpo_lab_ui.web.form.fields import add_fields
from grpo_lab_ui.web.markup import Html, note, table, tag
from grpo_lab_ui.web.report import PAGE, ROWS, write_report

NO_SLICES = "(nothing)"
UP_FRONT = ("eval.episodes", "eval.samples", "eval.greedy", "eval.split")
FOLDED = (
    *("sampling.temperature", "sampling.top_p", "sampling.top_k", "sampling.max_completion_length"),
    *("sampling.min_p", "sampling.repetition_penalty"),
    *("eval.mode", "eval.seed", "eval.success_layer"),
)
RIVALS = {
    FEW_SHOT: "The base model, with the list of labels and training examples in its prompt.",
    f"{MODEL_PREFIX}owner/name": "Any other model, by its Hub id or its folder.",
    f"{ADAPTER_PREFIX}owner/name": "An adapter on this run’s base.",
    f"{API_PREFIX}NAME@URL": (
        f"A model behind an OpenAI-compatible URL, which is sent the held-out prompts. Its key is in {KEY_VARIABLE}, "
        "where the app was started."
    ),
    f"{FEW_SHOT}:{MODEL_PREFIX}…": "Any of these, with the labels and examples in its prompt.",
}


class Progress(NamedTuple):
    run_id: str
    message: Html
    is_running: bool


def build(context: Context, tab: gr.Tab) -> None:
    with gr.Column(visible=False) as controls:
        with gr.Row(elem_classes="fields"):
            info = "What is evaluated: a checkpoint, another run, a scripted policy, or anything that Against takes."
            judged = gr.Dropdown([], label="Policy", info=info, allow_custom_value=True, scale=1)
            info = "Any number; the verdict is against the first. Empty is start, base and every scripted policy."
            against = gr.Dropdown([], label="Against", info=info, multiselect=True, allow_custom_value=True, scale=1)
        gr.HTML(_rivals_help())
        fields = add_fields(UP_FRONT, id_prefix="evaluate")
        with gr.Accordion("Decoding, and other tasks to catch regressions", open=False):
            fields += add_fields(FOLDED, id_prefix="evaluate")
            info = "Presets, other runs’ tasks or TOML files, on which the same models are compared too."
            tasks = gr.Dropdown([], label="Other tasks", info=info, multiselect=True, allow_custom_value=True)
        with gr.Row():
            start = gr.Button("Evaluate", variant="primary", size="lg", scale=5)
            cancel = gr.Button("Cancel", size="lg", visible=False)
    status = gr.HTML(elem_id="evaluating")
    results = EvaluationResults(context)
    followed = gr.State()  # the run whose settings the fields hold, and those settings
    done = gr.State()  # the run and the file of the last result asked for, with something new each time
    progress = gr.State()  # a Progress

    def open_on(run_id: str | None, earlier: Any, last: tuple[str, str, str] | None) -> dict[Any, Any]:
        if (run := context.find(run_id)) is None:
            return results.of(None) | {controls: gr.update(visible=False), followed: None}
        own = settings_of(run.config) | ({} if run.config.eval.episodes else {"eval.episodes": Eval().episodes})
        defaults = {field.component: own[field.key] for field in fields} | {judged: run.config.default_checkpoint}
        following = (run.id, list(defaults.values()))  # a worker may still write in what it chose
        updates = {controls: gr.update(visible=True), followed: following}
        if following != earlier:
            updates |= defaults | {against: [], tasks: []}
        return updates | results.of(run, last[1] if last and last[0] == run.id else None)

    def show_progress(run_id: str | None, news: Progress | None) -> dict[Any, Any]:
        """An evaluation goes on while another run is selected, but its progress and its error are its own run's."""
        is_running, message = bool(news and news.is_running), Html("")
        if context.find(run_id) is None:
            message = note("No run yet. Train one, then compare it here with its start, other runs and baselines.")
        elif news and news.run_id == run_id:
            message = news.message
        elif news and news.is_running:
            message = note(f"Another run, {news.run_id}, is being evaluated. Wait for it, or cancel it.", "plain")
        return {start: gr.update(interactive=not is_running), cancel: gr.update(visible=is_running), status: message}

    def offer(run_id: str | None) -> Iterator[list[Any]]:
        """The scripted policies come second, as listing them may have to load the task."""
        if (run := context.find(run_id)) is None:
            yield [gr.skip()] * 3
            return
        others = [choice for choice in run_choices(context.store) if choice[1] != run.id]
        sources = gr.update(choices=[*preset_names(), *others])
        policies = [*checkpoint_names(run), FEW_SHOT, *others]
        yield [gr.update(choices=policies), gr.update(choices=policies), sources]
        try:
            scripted, _ = next(context.inference.stream(PlayersRequest(run.config)))
        except LabError:
            return  # Evaluate says why, if it is pressed
        policies = [*checkpoint_names(run), FEW_SHOT, *scripted, *others]
        yield [gr.update(choices=policies), gr.update(choices=policies), gr.skip()]

    def evaluate(values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        run_id = values[context.selected] or ""
        yield {progress: Progress(run_id, note("Loading…", "plain"), is_running=True)}
        try:
            run = context.store.get(run_id)
            given = {field.key: values[field.component] for field in fields}
            config = with_changes(run, [f"{key}={'' if value is None else value}" for key, value in given.items()])
            who = (values[judged] or "", tuple(values[against] or ()))
            comparison = Comparison(run, config, *who, tuple(values[tasks] or ()))
            if not reusable_evaluation(comparison):
                for count, passes in context.inference.stream(EvaluateRequest(comparison)):
                    message = note(f"Evaluating: {count} of {passes} passes over the problems.", "plain")
                    yield {progress: Progress(run_id, message, is_running=True)}
            yield {progress: None, done: (run.id, comparison.result_file.name, secrets.token_hex(8))}
        except LabError as error:
            yield {progress: Progress(run_id, note(str(error), "bad"), is_running=False)}
        except Exception:  # Gradio reports it, and the button must work again
            yield {progress: None}
            raise

    quiet, lists, refresh = context.QUIET, [judged, against, tasks], context.refreshes[tab.label]
    settings = [field.component for field in fields]
    outputs = [controls, followed, *lists, *settings, *results.outputs]
    opened = refresh.listen(open_on, [context.selected, followed, done], outputs, [done.change])
    opened.then(offer, context.selected, lists, trigger_mode="always_last", **quiet)
    refresh.listen(show_progress, [context.selected, progress], [start, cancel, status], [progress.change])
    running = start.click(evaluate, {context.selected, *lists, *settings}, [progress, done], **quiet)
    cancel.click(lambda: None, outputs=progress, cancels=running, **quiet)


def _rivals_help() -> Html:
    rows = [[tag("code", written), tag("span", meaning, css="phrase")] for written, meaning in RIVALS.items()]
    return tag("details", tag("summary", "Rivals that you can type"), table(["Type", "For"], rows))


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
            with gr.Row() as self.downloads:
                download_button("Download the report (HTML)", partial(self._report, PAGE), inputs)
                download_button("Download the rows (CSV)", partial(self._report, ROWS), inputs)
        self.outputs = [self.panel, self.which, self.view, self.pickers, self.rival, self.column, self.closer]
        self.outputs.append(self.downloads)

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
        try:
            check_unchanged(run)
        except InputError as error:
            return self._withheld(error)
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
        titles = [(_title(run, each), name) for name, each in stored.items()]
        views = [earlier_note(run, evaluation), evaluation_view(evaluation), answers_view(evaluation)]
        return {
            self.panel: gr.update(visible=True),
            self.which: gr.update(choices=titles, value=file, visible=True),
            self.view: tag("div", *views, css="stack"),
            self.downloads: gr.update(visible=True),
            self.pickers: gr.update(visible=rows is not None),
            self.rival: gr.update(choices=list(evaluation.trained_vs), value=rival),
            self.column: gr.update(choices=[NO_SLICES, *columns], value=column if column in columns else NO_SLICES),
            self.closer: tag("div", *closer, css="stack"),
        }

    def _withheld(self, error: InputError) -> dict[Any, Any]:
        hidden = {part: gr.update(visible=False) for part in (self.which, self.pickers, self.downloads)}
        message = note(f"This run’s stored results are out of date, and are not shown. {error}", "bad")
        return hidden | {self.panel: gr.update(visible=True), self.view: message, self.closer: ""}

    def _report(self, name: str, values: dict[Any, Any], folder: Path) -> Path:
        run = self.context.store.get(values[self.context.selected] or "")
        evaluation = stored_evaluations(run).get(values[self.which])
        if evaluation is None:
            raise InputError("That evaluation is no longer there.")
        columns = [] if values[self.column] in (None, NO_SLICES) else [values[self.column]]
        rival = values[self.rival] if values[self.rival] in evaluation.trained_vs else ""
        write_report(run, evaluation, folder, columns, rival)
        return (folder / name).rename(folder / f"{run.id}-{name}")


def _title(run: Run, evaluation: Evaluation) -> str:
    rivals = [evaluation.reference, *(name for name in evaluation.trained_vs if name != evaluation.reference)]
    who = f"{evaluation.judged} against {', '.join(rivals[:3])}{'…' * (len(rivals) > 3)}"
    changes = [f"{key} = {value}" for key, value in evaluation.changes.items()]
    when = f"Step {evaluation.step}" + (" (earlier)" if has_trained_since(run, evaluation) else "")
    return " · ".join([when, who, *changes, *(f"and {name}" for name in evaluation.other_tasks)])
