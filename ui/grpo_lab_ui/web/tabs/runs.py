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
from grpo_lab.runs.sweeps import differing_settings, sweep_ids, with_sweeps_in_order
from grpo_lab_ui.web.charts import charts_component, charts_value
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.form.labels import label_of, value_in_words
from grpo_lab_ui.web.markup import Html, join, note, swatch, table, tag
from grpo_lab_ui.web.run_scope import RunScope, Values, problem_note
from grpo_lab_ui.web.run_words import steps_taken
from grpo_lab_ui.web.visitors.identity import on_a_space

REFRESH_SECONDS = 4
RUNS_LISTED = 50
MOST_OVERLAID = len(LAYER_COLOURS)
PUBLISH = "Show the selected run to visitors, who will see its held-out rows and their answers"
PUBLISHING = (
    "Anyone who can open this Space then sees its results, and can chat and play with its models. Logs and the "
    "config stay yours. [See the visitors’ page](/visit/)."
)
CHOOSE_ON_CLICK = """element.addEventListener("click", (event) => {
  const id = event.target.closest("tr")?.querySelector(".id")?.textContent;
  if (id) trigger("select", {id});
});"""


def build(context: Context, tab: gr.Tab) -> None:
    _Runs(context, tab).listen()


class _Runs:
    def __init__(self, context: Context, tab: gr.Tab) -> None:
        self.context = context
        self.listing = gr.HTML(elem_id="runs-table", js_on_load=CHOOSE_ON_CLICK)
        with gr.Row(visible=False) as self.actions:
            self.name = gr.Textbox("", label="Name of the selected run", max_lines=1, scale=4, min_width=280)
            self.rename, self.clone, self.delete = (
                gr.Button(label, scale=1, min_width=165, elem_classes="beside-field")
                for label in ("Rename", "Clone and edit", "Delete…")
            )
        self.published = gr.Checkbox(label=PUBLISH, info=PUBLISHING, visible=False)
        self.shown = gr.State()  # the name and the tick, as they were last sent
        self.problem = gr.HTML(elem_id="runs-problem")
        with gr.Row(visible=False) as self.asking:
            self.confirm, self.keep = gr.Button("Delete it for good", variant="stop"), gr.Button("Keep it")
        self.to_delete = gr.State()  # the run that the question named, whatever is selected by the time of the answer
        self.overlay = gr.Dropdown(
            [],
            multiselect=True,
            max_choices=MOST_OVERLAID,
            allow_custom_value=True,
            label="Overlay",
            info=f"Up to {MOST_OVERLAID} runs to draw together, with the settings that differ.",
            visible=False,
        )
        self.differences = gr.HTML(elem_id="differences")
        self.charts = charts_component("overlay")
        self.drawn = gr.State({})  # what this browser was last told of the overlay
        self.no_question = {self.problem: "", self.asking: gr.update(visible=False), self.to_delete: None}
        of_all_runs = [self.listing, self.overlay, self.differences, self.charts, self.drawn]
        self.scope = RunScope(context, tab, self.problem, keeping=[*of_all_runs, *self.no_question])

    def listen(self) -> None:
        context, scope = self.context, self.scope
        selected, quiet = context.selected, context.QUIET
        scope.refresh.trigger_every(REFRESH_SECONDS)
        scope.draw(self._draw, [self.shown, self.overlay, self.drawn], also_on=[self.overlay.input])
        scope.on([self.rename.click, self.name.submit], self._rename, [self.name], also=[selected])
        scope.on([self.published.input], self._publish, [self.published], trigger_mode="always_last")
        scope.on([self.delete.click], self._ask, [])
        self.listing.select(self._choose, outputs=selected, trigger_mode="always_last", **quiet)
        self.clone.click(lambda run_id: context.clone(run_id, {}), selected, [context.cloning, context.tabs], **quiet)
        self.keep.click(lambda: dict(self.no_question), outputs=list(self.no_question), **quiet)
        answered = [*self.no_question, scope.refresh.signal, selected]
        self.confirm.click(self._delete, [self.to_delete, selected], answered, **quiet)

    def _draw(self, values: Values) -> Values:
        runs = with_sweeps_in_order(self.context.store.runs())
        run = next((each for each in runs if each.id == values[self.context.selected]), None)
        updates = {self.listing: _listing(runs, run)} | self._draw_overlay(values, runs, run)
        if run is None:
            return updates
        name, is_shown = run.status().name, is_published(run)
        earlier_name, was_shown = values[self.shown] or (None, None)
        if name != earlier_name:
            updates |= {self.name: name, self.actions: gr.update(visible=True)}
        if is_shown != was_shown:
            updates[self.published] = gr.update(value=is_shown, visible=on_a_space())
        return updates | {self.shown: (name, is_shown)}

    def _draw_overlay(self, values: Values, runs: list[Run], selected: Run | None) -> Values:
        """It follows the selected run until the person picks their own, and again when they select another sweep."""
        ids, earlier = values[self.overlay] or [], values[self.drawn]
        usable = {run.id: run for run in runs}
        sweep = [run_id for run_id in sweep_ids(selected) if run_id in usable] if selected else []
        suggested = _suggested(runs, selected, sweep)
        is_new_sweep = len(sweep) > 1 and sweep != earlier.get("sweep")
        wanted = suggested if is_new_sweep or ids == earlier.get("suggested", []) else ids
        overlaid = [usable[run_id] for run_id in wanted if run_id in usable and not usable[run_id].damage]
        wanted, labelled = [run.id for run in overlaid], _by_short_label(overlaid)
        now = {
            "sweep": sweep,
            "suggested": suggested,
            "choices": [(run.label(), run.id) for run in runs],
            "curves": [(label, run.id, run.status().progress) for label, run in labelled.items()],
        }
        updates: Values = {self.drawn: now}
        if wanted != ids:
            updates[self.overlay] = gr.update(choices=now["choices"], visible=bool(runs), value=wanted)
        elif now["choices"] != earlier.get("choices"):
            updates[self.overlay] = gr.update(choices=now["choices"], visible=bool(runs))
        if now["curves"] != earlier.get("curves"):
            updates[self.differences] = _differences(labelled)
            updates[self.charts] = charts_value(overlaid_charts(labelled), ", ".join(wanted), name_curves=True)
        return updates

    def _publish(self, values: Values) -> Values:
        set_published(self.context.store.get(values[self.context.selected] or ""), values[self.published])
        return self.scope.refresh.trigger()

    def _rename(self, values: Values) -> Values:
        store = self.context.store
        try:
            store.get(values[self.context.selected] or "").rename(values[self.name])
        except LabError as error:
            gr.Warning(escape(str(error)))
        return self.scope.refresh.trigger() | {self.context.selected: gr.update(choices=run_choices(store))}

    def _ask(self, values: Values) -> Values:
        """Only an answer takes the question away."""
        run = self.context.store.get(values[self.context.selected] or "")
        question = note(f"Delete {run.label()}, with its adapters and logs? This cannot be undone.", "bad")
        return {self.problem: question, self.asking: gr.update(visible=True), self.to_delete: run.id}

    def _delete(self, run_id: str | None, selected: str | None) -> Values:
        store = self.context.store
        try:
            store.delete(store.get(run_id or ""))
        except LabError as error:
            return self.no_question | {self.problem: problem_note(error)}
        choices = run_choices(store)
        listed = gr.update(choices=choices)
        if selected == run_id:
            listed["value"] = choices[0][1] if choices else None
        return self.no_question | self.scope.refresh.trigger() | {self.context.selected: listed}

    def _choose(self, event: gr.EventData) -> Any:
        return gr.update(choices=run_choices(self.context.store), value=event.id)


def _suggested(runs: list[Run], selected: Run | None, sweep: list[str]) -> list[str]:
    """The selected run's sweep, or as much of it as fits. A run that stands alone gets the newest other one."""
    if selected is None:
        return []
    if len(sweep) > 1:
        start = sweep.index(selected.id) // MOST_OVERLAID * MOST_OVERLAID
        ids = sweep[start : start + MOST_OVERLAID]
    else:
        ids = [selected.id, *(run.id for run in runs[:2] if run != selected)][:2]
    by_id = {run.id: run for run in runs}
    return [run_id for run_id in ids if not by_id[run_id].damage]


def _listing(runs: list[Run], selected: Run | None) -> Html:
    if not runs:
        return note("No run yet. Start one in Train, or queue several to compare here.")
    older = len(runs) - RUNS_LISTED
    header = ["Run", "State", "Progress", "Task", "Model", "Held-out result"]
    rows = table(header, [_row(run, run == selected) for run in runs[:RUNS_LISTED]], css="stacking")
    return join(
        rows, tag("p", f"The Run box at the top also finds {older:,} older ones.", css="muted") if older > 0 else ""
    )


def _row(run: Run, is_selected: bool) -> list[str]:
    status = run.status()
    run_id = tag("small" if status.name else "span", run.id, css="id chosen" if is_selected else "id")
    if run.damage:
        return [run_id, tag("span", "damaged", css="state failed"), run.damage, "", "", ""]
    state = tag("span", status.state, css=f"state {status.state}")
    return [
        join(tag("strong", status.name), run_id),
        join(state, "shown to visitors" if is_published(run) else ""),
        phase_and_count(status.progress) if status.state == "running" else steps_taken(run, run.saved_step()),
        run.config.env.name,
        Path(run.config.model).name,
        _result(run),
    ]


def _result(run: Run) -> str:
    """The verdict's own figure, and its change."""
    evaluation = stored_evaluation(run)
    if evaluation is None:
        return ""
    measure = evaluation.main_measure
    change = tag("small", f"change {measure.written_difference(evaluation.overall_gain)}", css="muted")
    return join(tag("strong", f"{measure.title} {measure.of(evaluation.judged)}"), change)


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
    if not settings:
        return tag("p", "Their settings are the same.", css="muted")
    env_name = next(iter(runs.values())).config.env.name
    colours = layer_colours(list(runs))
    rows = []
    for key, values in settings.items():
        cells = [swatch(value_in_words(value), colour) for value, colour in zip(values, colours.values(), strict=True)]
        rows.append([tag("strong", label_of(key, env_name) or key), *cells])
    return table(["Setting", *map(swatch, colours, colours.values())], rows, css="stacking with-header")
