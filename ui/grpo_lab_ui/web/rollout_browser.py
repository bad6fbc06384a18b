"""The rollout browser: any step's groups, filtered by score or text."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.runs.rollout_log import WHOLE_SCORES, Filter, matching_rollouts, step_rollouts
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.downloads import download_button
from grpo_lab_ui.web.markup import Html, join, note, tag
from grpo_lab_ui.web.run_views import group_view

GROUPS_A_PAGE = 4
EXPLANATION = (
    "A group is one prompt and the replies sampled for it. A reply’s advantage (Adv.) is how far it beat its group: "
    "GRPO makes those above 0 likelier."
)


class RolloutBrowser:
    def __init__(self, context: Context, news: gr.State) -> None:
        """`news` changes whenever the selected run does."""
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
                self.text = box(label="Containing", placeholder="text in the prompt or a reply", scale=3)
                self.page = gr.Number(1, precision=0, label="Page", min_width=90)
            self.view = gr.HTML(elem_id="groups")
            controls = [self.step, self.score, self.low, self.high, self.text, self.page]
            inputs = {context.selected, *controls}
            with gr.Row():
                download_button("Export this step’s matches as JSONL", partial(self._export, False), inputs)
                download_button("Export all steps’ matches as JSONL", partial(self._export, True), inputs)

        self.followed = gr.State()  # the run whose layers the Score box lists
        gr.on(
            [news.change, *(each.change for each in controls)],
            self._draw,
            inputs | {self.followed},
            [self.view, self.score, self.step, self.followed],
            trigger_mode="always_last",
            **context.QUIET,
        )

    def _draw(self, values: dict[Any, Any]) -> dict[Any, Any]:
        run = self.context.find(values[self.context.selected])
        if run is None or run.id == values[self.followed]:
            return {self.view: self._show(values)}
        cleared = {self.score: "total", self.step: ""} if values[self.followed] else {}
        scores = gr.update(choices=[*WHOLE_SCORES, *run.config.weights], **{"value": "total"} if cleared else {})
        return cleared | {self.view: self._show(values | cleared), self.score: scores, self.followed: run.id}

    def _show(self, values: dict[Any, Any]) -> Html:
        run = self.context.find(values[self.context.selected])
        try:
            record, wanted = run and step_rollouts(run, self._step(values)), self._filter(values)
        except LabError as error:
            return note(str(error), "bad")
        if not (run and record):
            return Html("")
        groups = wanted.apply(record["groups"])
        pages = max(1, math.ceil(len(groups) / GROUPS_A_PAGE))
        page = min(pages, max(1, values[self.page] or 1))
        shown = groups[(page - 1) * GROUPS_A_PAGE : page * GROUPS_A_PAGE]
        counts = (
            f"Step {record['step']:,}: {len(groups)} of {len(record['groups'])} groups match. Page {page} of {pages}."
        )
        cards = (group_view(group, list(run.config.weights)) for group in shown)
        return join(tag("p", counts, css="muted"), tag("div", *cards, css="cards"))

    def _export(self, all_steps: bool, values: dict[Any, Any], folder: Path) -> Path:
        run = self.context.store.get(values[self.context.selected] or "")
        step = None if all_steps else self._step(values) or run.steps_done()
        path = folder / f"{run.id}-{'rollouts' if all_steps else f'step-{step}'}.jsonl"
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(each) + "\n" for each in matching_rollouts(run, step, self._filter(values)))
        return path

    def _step(self, values: dict[Any, Any]) -> int | None:
        return _number(int, values[self.step].replace(",", ""), "Step", None)

    def _filter(self, values: dict[Any, Any]) -> Filter:
        low = _number(float, values[self.low], "At least", -math.inf)
        return Filter(
            values[self.score], low, _number(float, values[self.high], "At most", math.inf), values[self.text]
        )


def _number(kind: type, text: str, label: str, default: Any) -> Any:
    try:
        return kind(text) if text.strip() else default
    except ValueError:
        raise InputError(f"{label}: {text!r} is not a {'whole ' * (kind is int)}number.") from None
