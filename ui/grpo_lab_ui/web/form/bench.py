"""The reward bench: see each layer's score and the advantages for a few completions, before training."""

import re
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.inference.messages import BenchRequest
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.form.settings_form import SettingsForm
from grpo_lab_ui.web.markup import join, note, tag
from grpo_lab_ui.web.run_views import group_view

MAX_TYPED = 32


class Bench:
    def __init__(self, context: Context, form: SettingsForm) -> None:
        self.context, self.form = context, form
        with gr.Row():
            self.completions = gr.Textbox(
                "",
                label="Reward bench: completions to try",
                info="One on each line. For longer ones, put a line of --- between them.",
                lines=3,
                scale=4,
            )
            self.number = gr.Number(0, precision=0, label="Problem", info="Which training problem.", min_width=120)
        with gr.Row():
            self.score = gr.Button("Score these")
            self.sample = gr.Button("Sample from the model and score")
        self.view = gr.HTML(elem_id="bench")

    def connect(self) -> None:
        """Once the whole form is laid out."""
        inputs, outputs = self.form.inputs | {self.completions, self.number}, [*self.form.outputs, self.view]
        for button, sampled in ((self.score, False), (self.sample, True)):
            button.click(partial(self._try, sampled), inputs, outputs, **self.context.QUIET)

    def _try(self, sampled: bool, values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        yield {self.view: note("Sampling and scoring…" if sampled else "Scoring…", "plain")}
        try:
            typed = [] if sampled else _split(values[self.completions])
            request = BenchRequest(self.form.read(values), abs(values[self.number] or 0), typed, secrets.randbits(32))
            group, layers, answer = next(self.context.inference.stream(request))
        except LabError as error:
            yield self.form.refusing(error, values) | {self.view: note(str(error), "bad")}
            return
        tied = len(group["rollouts"]) > 1 and not any(each["advantage"] for each in group["rollouts"])
        remarks = [f"This row's answer: {answer}"] if answer else []
        remarks += ["All totals are equal, so this group would teach the model nothing."] if tied else []
        view = join(group_view(group, layers), *(tag("p", remark, css="muted") for remark in remarks))
        yield self.form.marked_with({}, values) | {self.view: view}


def _split(text: str) -> list[str]:
    blocks = re.split(r"(?m)^---[ \t]*$", text)
    completions = [each.strip("\n") for each in (blocks if len(blocks) > 1 else text.split("\n")) if each.strip()]
    if not 0 < len(completions) <= MAX_TYPED:
        raise InputError(f"Type from 1 to {MAX_TYPED} completions, or sample them from the model.")
    return completions
