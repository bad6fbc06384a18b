"""Predict: a table in, and the same rows out with the model's completions."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.inference.messages import PredictRequest
from grpo_lab.inference.prediction.job import Job, Predictions
from grpo_lab.inference.prediction.writers import COMPLETION, cell_text, check_fits
from grpo_lab.runs.choices import checkpoint_names
from grpo_lab.runs.status import duration
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.markup import Html, join, note, table, tag
from grpo_lab_ui.web.run_scope import RunScope, Values, problem_note
from grpo_lab_ui.web.served_files import predictions_file

RECOMMENDED = "recommended"
SAME_FORMAT = "As the table’s"
FORMATS = [SAME_FORMAT, ".xlsx", ".csv", ".tsv", ".jsonl", ".json", ".parquet"]
ROWS_SHOWN, COLUMNS_SHOWN, CHARACTERS_SHOWN = 20, 4, 300
WRAPPING = "white-space:pre-wrap;overflow-wrap:anywhere;min-width:6em"
INTRODUCTION = (
    "Give a table with the columns that this run’s prompts are made from; it needs no answers. "
    "You get the same rows back, each with the model’s completion."
)


def build(context: Context, tab: gr.Tab) -> None:
    empty = gr.HTML(note("No trained model yet. Train one, then have it answer a whole table here."))
    with gr.Column(visible=False) as panel:
        gr.HTML(tag("p", INTRODUCTION, css="muted"))
        source = gr.File(label="Table: CSV, TSV, xlsx, JSON, JSONL or Parquet", height=150, elem_id="predict-table")
        with gr.Row():
            info = "The recommended one was best on validation."
            checkpoint = gr.Dropdown([], value=None, label="Answer with", info=info, allow_custom_value=True)
            info = "For a spreadsheet, xlsx keeps text such as 007."
            suffix = gr.Dropdown(FORMATS, value=SAME_FORMAT, label="Save as", info=info)
            sheet = gr.Textbox(label="Sheet to read", info="Only for a file with several tables.", max_lines=1)
        with gr.Row():
            start = gr.Button("Add completions", variant="primary", size="lg", scale=5)
            stop = gr.Button("Stop, and keep what is done", size="lg", visible=False, scale=2)
        status = gr.HTML(elem_id="predicting")
        file = gr.File(label="The table with its completions", interactive=False, visible=False, elem_id="predicted")
        preview = gr.HTML(elem_id="predictions")
    scope = RunScope(context, tab, status, keeping=[source, suffix, sheet])
    stopping = gr.State({"asked": False})  # one object, which all of a browser's handlers share

    def draw(values: Values) -> Values:
        run = context.find(values[context.selected])
        names = checkpoint_names(run) if run else []
        if "trained" not in names:
            return {empty: gr.update(visible=True), panel: gr.update(visible=False)}
        choices = list(dict.fromkeys([RECOMMENDED, *names]))
        return {
            empty: gr.update(visible=False),
            panel: gr.update(visible=True),
            checkpoint: gr.update(choices=choices, value=values[checkpoint] or RECOMMENDED),
        }

    def showing(view: str, is_busy: bool = False) -> Values:
        buttons = {start: gr.update(interactive=not is_busy), stop: gr.update(visible=is_busy)}
        return buttons | {status: view, file: gr.update(value=None, visible=False), preview: ""}

    def predict(values: Values) -> Iterator[Values]:
        values[stopping]["asked"] = False
        yield showing(note("Reading the table…", "plain"), is_busy=True)
        try:
            if not values[source]:
                raise InputError("Give a table first.")
            run, path = context.store.get(values[context.selected] or ""), Path(values[source])
            job = Job(run, path, values[checkpoint], values[sheet].strip() or None)
            target = predictions_file(path, "" if values[suffix] == SAME_FORMAT else values[suffix])
            check_fits(target, job.table)
            yield {status: note("Loading the model…", "plain")}
            write: Callable[[Path], Predictions] = job.finish
            for view in _progress_views(context.inference.stream(PredictRequest(job)), job.table.size):
                if values[stopping]["asked"]:
                    write = job.write
                    break  # which drops the stream, and so ends the work
                yield {status: view}
            yield {status: note("Writing the table…", "plain")}
            rows = _rows_view(job)
            result = write(target)
            yield showing(_result_view(result)) | {file: gr.update(value=str(target), visible=True), preview: rows}
        except LabError as error:
            yield showing(problem_note(error))

    def ask_to_stop(wish: dict[str, bool]) -> None:
        wish["asked"] = True
        gr.Info("Stopping after this batch.")

    scope.draw(draw, [checkpoint])
    scope.on([start.click], predict, [source, checkpoint, suffix, sheet, stopping])
    stop.click(ask_to_stop, stopping, **context.QUIET)


def _progress_views(counts: Iterator[int], size: int) -> Iterator[Html]:
    done_before, began = None, 0.0
    for done in counts:
        text = f"Answering: {done:,} of {size:,} rows"
        if done_before is None:
            done_before, began = done, time.monotonic()
        elif done < size:
            text += f" · about {duration((time.monotonic() - began) / (done - done_before) * (size - done))} left"
        bar = tag("div", tag("div", style=f"width:{done / size:.1%}"), css="bar")
        yield tag("div", tag("p", text), bar, css="card")


def _result_view(result: Predictions) -> Html:
    lines = [f"{result.headline()} {result.model}.", *result.remarks()]
    if result.waiting:
        lines.append("Add completions goes on from here, also after the same table is given again.")
    return note("\n".join(lines), "good" if result.answered == result.rows else "plain")


def _rows_view(job: Job) -> Html:
    names = list(job.table.columns)[:COLUMNS_SHOWN]
    rows = []
    for row, completion in islice(zip(job.table.rows(), job.log.in_order(job.table.size), strict=True), ROWS_SHOWN):
        texts = [cell_text(row.get(name)) for name in names]
        texts.append(cell_text(completion.text if completion else None))
        rows.append([tag("div", _shortened(text), style=WRAPPING) for text in texts])
    caption = tag("p", f"The first {ROWS_SHOWN} rows:", css="muted") if job.table.size > ROWS_SHOWN else ""
    header = [job.renamed_columns.get(name, name) for name in names]
    return join(caption, table([*header, COMPLETION], rows))


def _shortened(text: str) -> str:
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}…"
