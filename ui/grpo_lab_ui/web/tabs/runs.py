"""Runs: the queue and the history. Rename, clone or delete one, and overlay several."""

from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import LabError
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.runs.curves import LAYER_COLOURS, layer_colours, overlaid_charts
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import phase_and_count
from grpo_lab.runs.store import is_published, set_published
from grpo_lab.runs.sweeps import differing_settings
from grpo_lab_ui.web.charts import charts_component, charts_value
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.markup import Html, join, note, swatch, table, tag
from grpo_lab_ui.web.visitors.identity import on_a_space

REFRESH_SECONDS = 4
RUNS_LISTED = 50
PUBLISHING = (
    "Anyone who can open this Space then sees its results, can chat and play with its models, and sees held-out "
    "problems with their answers. Logs and settings stay yours. [See the visitors’ page](/visit/)."
)
CHOOSE_ON_CLICK = """element.addEventListener("click", (event) => {
  const id = event.target.closest("tr")?.querySelector(".id")?.textContent;
  if (id) trigger("select", {id});
});"""


def build(context: Context, tab: gr.Tab) -> None:
    listing = gr.HTML(elem_id="runs-table", js_on_load=CHOOSE_ON_CLICK)
    with gr.Row(visible=False) as actions:
        name = gr.Textbox("", label="Name of the selected run", max_lines=1, scale=4)
        rename, clone, delete = (
            gr.Button(label, scale=1, min_width=130, elem_classes="beside-field")
            for label in ("Rename", "Clone and edit", "Delete…")
        )
    published = gr.Checkbox(label="Show the selected run to visitors", info=PUBLISHING, visible=on_a_space())
    problem = gr.HTML(elem_id="runs-problem")
    with gr.Row(visible=False) as asking:
        confirm, keep = gr.Button("Delete it for good", variant="stop"), gr.Button("Keep it")
    to_delete = gr.State()  # the run that the question named, whatever is selected by the time of the answer
    overlay = gr.Dropdown(
        [],
        multiselect=True,
        max_choices=len(LAYER_COLOURS),
        allow_custom_value=True,
        label="Overlay",
        info="Runs to draw together, with the settings that differ.",
        visible=False,
    )
    differences = gr.HTML(elem_id="differences")
    charts = charts_component("overlay")
    drawn = gr.State({})  # what this browser was last told
    refresh, no_question = (
        context.refreshes[tab.label],
        {problem: "", asking: gr.update(visible=False), to_delete: None},
    )

    def draw(run_id: str | None, ids: list[str] | None, earlier: dict[str, Any]) -> dict[Any, Any]:
        run, choices = context.find(run_id), run_choices(context.store)
        kept = [each.id for each in _existing(context, ids or []) if not each.damage]
        if not kept and choices != earlier.get("choices"):
            kept = [each.id for each in context.store.runs()[:2] if not each.damage]
        labelled = _by_short_label(_existing(context, kept))
        now = {
            "name": (run_id, run.status().name if run else ""),
            "published": (run_id, bool(run and is_published(run))),
            "choices": choices,
            "curves": [(label, each.id, each.status().progress) for label, each in labelled.items()],
        }
        changed = {key for key, value in now.items() if value != earlier.get(key)}
        updates = {listing: _listing(context.store.runs(), run_id), drawn: now}
        if "name" in changed:
            updates[name] = run.status().name if run else ""
        if "published" in changed:
            updates[published] = gr.update(value=bool(run and is_published(run)), interactive=run is not None)
        if "choices" in changed:
            updates[overlay] = gr.update(
                choices=choices, visible=bool(choices), **{} if kept == ids else {"value": kept}
            )
            updates[actions] = gr.update(visible=bool(choices))
        if "curves" in changed:
            updates[differences] = _differences(labelled)
            updates[charts] = charts_value(overlaid_charts(labelled), ", ".join(kept), name_curves=True)
        return updates

    def publish(run_id: str | None, wanted: bool) -> dict[Any, Any]:
        if run := context.find(run_id):
            set_published(run, wanted)
        return refresh.trigger()

    def rename_run(run_id: str | None, text: str) -> dict[Any, Any]:
        try:
            context.store.get(run_id or "").rename(text)
        except LabError as error:
            gr.Warning(escape(str(error)))
        return refresh.trigger() | {context.selected: gr.update(choices=run_choices(context.store))}

    def ask(run_id: str | None) -> dict[Any, Any]:
        """Only an answer takes the question away."""
        if (run := context.find(run_id)) is None:
            return no_question
        question = note(f"Delete {run.label()}, with its adapters and logs? This cannot be undone.", "bad")
        return {problem: question, asking: gr.update(visible=True), to_delete: run.id}

    def delete_run(run_id: str | None, selected: str | None) -> dict[Any, Any]:
        try:
            context.store.delete(context.store.get(run_id or ""))
        except LabError as error:
            return no_question | {problem: note(str(error), "bad")}
        choices = run_choices(context.store)
        newest = {"value": choices[0][1] if choices else None} if selected == run_id else {}
        return no_question | refresh.trigger() | {context.selected: gr.update(choices=choices, **newest)}

    def choose(event: gr.EventData) -> Any:
        return gr.update(choices=run_choices(context.store), value=event.id)

    selected, quiet = context.selected, context.QUIET
    views = [listing, actions, name, published, overlay, differences, charts, drawn]
    refresh.trigger_every(REFRESH_SECONDS)
    refresh.listen(draw, [selected, overlay, drawn], views, also_on=[overlay.input])
    listing.select(choose, outputs=selected, trigger_mode="always_last", **quiet)
    gr.on([rename.click, name.submit], rename_run, [selected, name], [refresh.signal, selected], **quiet)
    published.input(publish, [selected, published], refresh.signal, trigger_mode="always_last", **quiet)
    clone.click(lambda run_id: context.clone(run_id, {}), selected, [context.cloning, context.tabs], **quiet)
    delete.click(ask, selected, list(no_question), **quiet)
    keep.click(lambda: dict(no_question), outputs=list(no_question), **quiet)
    confirm.click(delete_run, [to_delete, selected], [*no_question, refresh.signal, selected], **quiet)


def _existing(context: Context, ids: list[str]) -> list[Run]:
    return [run for run in map(context.find, ids) if run]


def _listing(runs: list[Run], selected: str | None) -> Html:
    if not runs:
        return note("No run yet. Start one in Train, or queue several to compare here.")
    older = len(runs) - RUNS_LISTED
    header = ["Run", "State", "Progress", "Task", "Model", "Trained − start"]
    rows = table(header, [_row(run, run.id == selected) for run in runs[:RUNS_LISTED]])
    return join(
        rows, tag("p", f"The Run box at the top also finds {older:,} older ones.", css="muted") if older > 0 else ""
    )


def _row(run: Run, is_selected: bool) -> list[str]:
    status = run.status()
    run_id = tag("small" if status.name else "span", run.id, css="id chosen" if is_selected else "id")
    if damage := run.damage:
        return [run_id, tag("span", "damaged", css="state failed"), tag("span", damage, css="reply wide"), "", "", ""]
    evaluation = stored_evaluation(run)
    return [
        join(tag("strong", status.name), run_id),
        join(tag("span", status.state, css=f"state {status.state}"), "shown to visitors" if is_published(run) else ""),
        phase_and_count(status.progress) if status.state == "running" else f"{run.saved_step():,} steps",
        run.config.env.name,
        Path(run.config.model).name,
        str(evaluation.gain) if evaluation else "",
    ]


def _by_short_label(runs: list[Run]) -> dict[str, Run]:
    names = [run.status().name for run in runs]
    labelled = {}
    for name, run in zip(names, runs, strict=True):
        is_unique = name and names.count(name) == 1
        labelled[name if is_unique else run.label()] = run
    return labelled


def _differences(runs: dict[str, Run]) -> Html:
    if len(runs) < 2:
        return Html("")
    settings = differing_settings([run.config for run in runs.values()])
    rows = []
    for key, values in settings.items():
        texts = ["–" if value is None else str(value) for value in values]
        rows.append([key, *(tag("span", text, css="reply wide") for text in texts)])
    header = ["Setting", *(swatch(label, colour) for label, colour in layer_colours(list(runs)).items())]
    return table(header, rows) if rows else tag("p", "Their settings are the same.", css="muted")
