"""The rollout browser: any step's groups, filtered by score or text."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.runs.rollout_log import WHOLE_SCORES, Filter, matching_rollouts, step_rollouts, weights_at
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.downloads import download_button
from grpo_lab_ui.web.markup import Html, join, note, tag
from grpo_lab_ui.web.run_scope import RunScope, Values
from grpo_lab_ui.web.run_views import group_view

GROUPS_A_PAGE = 4
EXPLANATION = (
    "A group is one prompt and the replies sampled for it. A reply’s advantage (Adv.) is how far it beat its group: "
    "GRPO makes those above 0 likelier. A filter on a layer is on its own score, before the weight."
)
PLACES = [("either", "both"), ("reply", "reply"), ("prompt", "prompt")]


class RolloutBrowser:
    def __init__(self, context: Context) -> None:
        self.context = context
        box = partial(gr.Textbox, "", max_lines=1, min_width=90)
        with gr.Column(visible=False) as self.panel:
            gr.HTML(join(tag("h3", "Rollouts"), tag("p", EXPLANATION, css="muted")))
            with gr.Row():
                self.step = box(label="Step", placeholder="newest")
                self.score = gr.Dropdown(
                    list(WHOLE_SCORES), value="total", label="Score", allow_custom_value=True, min_width=150, scale=2
                )
                self.low, self.high = box(label="At least"), box(label="At most")
                self.text = box(label="Containing", placeholder="any text", min_width=150, scale=2)
                self.within = gr.Dropdown(
                    PLACES, value="both", label="In prompt or reply", filterable=False, min_width=160
                )
                self.page = gr.Number(1, precision=0, label="Page", min_width=90)
            self.view = gr.HTML(elem_id="groups")
            self.controls = [self.step, self.score, self.low, self.high, self.text, self.within, self.page]
            inputs = {context.selected, *self.controls}
            with gr.Row():
                download_button("Export this step’s matches as JSONL", partial(self._export, False), inputs)
                download_button("Export all steps’ matches as JSONL", partial(self._export, True), inputs)

    def listen(self, scope: RunScope, news: gr.State) -> None:
        """`news` changes whenever the run has taken a step."""
        triggers = [news.change, *(control.change for control in self.controls)]
        scope.on(triggers, self._draw, self.controls, trigger_mode="always_last")

    def opening_on(self, run: Run) -> Values:
        return {self.score: gr.update(choices=[*WHOLE_SCORES, *run.config.weights])}

    def _draw(self, values: Values) -> Values:
        try:
            run = self.context.find(values[self.context.selected])
            return {self.view: self._show(run, values) if run else ""}
        except LabError as error:
            return {self.view: note(str(error), "bad")}

    def _show(self, run: Run, values: Values) -> Html:
        record, wanted = step_rollouts(run, self._step(values)), self._filter(run, values)
        if record is None:
            return Html("")
        step, groups = record["step"], wanted.apply(record["groups"])
        pages = max(1, math.ceil(len(groups) / GROUPS_A_PAGE))
        page = min(pages, max(1, values[self.page] or 1))
        shown = groups[(page - 1) * GROUPS_A_PAGE : page * GROUPS_A_PAGE]
        counts = f"Step {step:,}: {len(groups)} of {len(record['groups'])} groups match. Page {page} of {pages}."
        weights = weights_at(run, step)
        cards = [group_view(group, weights) for group in shown]
        return join(tag("p", counts, css="muted"), tag("div", *cards, css="cards"))

    def _export(self, all_steps: bool, values: Values, folder: Path) -> Path:
        run = self.context.store.get(values[self.context.selected] or "")
        step = None if all_steps else self._step(values)
        if step is None and not all_steps:
            step = run.steps_done()
        path = folder / f"{run.id}-{'rollouts' if all_steps else f'step-{step}'}.jsonl"
        matches = matching_rollouts(run, step, self._filter(run, values))
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(each) + "\n" for each in matches)
        if not path.stat().st_size:
            raise InputError("No rollout matches, so there is nothing to export.")
        return path

    def _step(self, values: Values) -> int | None:
        return _number(int, values[self.step].replace(",", ""), "Step", None)

    def _filter(self, run: Run, values: Values) -> Filter:
        low = _number(float, values[self.low], "At least", -math.inf)
        high = _number(float, values[self.high], "At most", math.inf)
        wanted = Filter(values[self.score] or "total", low, high, values[self.text], values[self.within])
        wanted.check(run)
        return wanted


def _number(kind: type, text: str, label: str, default: Any) -> Any:
    try:
        return kind(text) if text.strip() else default
    except ValueError:
        raise InputError(f"{label}: {text!r} is not a {'whole ' * (kind is int)}number.") from None
