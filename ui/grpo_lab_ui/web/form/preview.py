"""Previewing the task in the form: its rows, the guessed columns and the exact prompt."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gradio as gr

from grpo_lab.core.errors import LabError
from grpo_lab.diagnosis.preview import Preview
from grpo_lab.envs.dataset.options import NONE
from grpo_lab.inference.messages import PreviewRequest
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.form.fields import Field
from grpo_lab_ui.web.form.settings_form import SettingsForm
from grpo_lab_ui.web.markup import Html, join, note, table, tag


class PreviewPanel:
    def __init__(self, context: Context, form: SettingsForm) -> None:
        self.context, self.form = context, form
        self.button = gr.Button("Preview the prompt and check the task")
        self.view = gr.HTML(elem_id="preview")

    def connect(self) -> None:
        """Once the whole form is laid out."""
        form = self.form
        wiring = {"inputs": form.inputs, "outputs": [*form.outputs, self.view], **self.context.QUIET}
        triggers = [field.component.submit for field in form.fields if field.widget == "file"]
        triggers += [field.component.select for field in form.fields if field.widget == "column"]
        gr.on([self.button.click, *triggers], self._show, trigger_mode="always_last", **wiring)
        for field in form.fields:
            if field.upload:
                uploaded = field.upload.upload(
                    partial(self._take, field), field.upload, form.outputs, **self.context.QUIET
                )
                uploaded.then(self._show, **wiring)

    def _take(self, field: Field, path: str) -> dict[Any, Any]:
        """New data has new columns, so the old choices go."""
        columns = [each for each in self.form.fields if each.owner == field.owner and each.widget == "column"]
        return {field.component: path} | {each.component: None for each in columns if field.key == "env.path"}

    def _show(self, values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        shown, form = Preview(), self.form
        yield {self.view: note("Reading…", "plain")}
        try:
            config = form.read(values | {form.own_layers.declared: {}})  # the file may declare other layers now
            for shown in self.context.inference.stream(PreviewRequest(config)):
                waiting = "" if shown.prompt else note("Loading the model's tokenizer…", "plain")
                yield self._column_choices(shown, values) | {self.view: join(_view(shown), waiting)}
            yield form.marked_with({}, values) | self._column_choices(shown, values)
            yield {form.own_layers.declared: shown.own_layers}
        except LabError as error:
            yield form.refusing(error, values) | {self.view: join(_view(shown), note(str(error), "bad"))}

    def _column_choices(self, shown: Preview, values: dict[Any, Any]) -> dict[Any, Any]:
        updates = {}
        for field in self.form.in_use(values):
            if field.widget == "column" and shown.table:
                guess = shown.options.get(field.key.removeprefix("env."))
                # A guess is shown and not filled in, or it would count as the person's choice from then on.
                help_text = f"Guessed: {guess}" if guess and not values[field.component] else field.help
                updates[field.component] = gr.update(
                    choices=["", *shown.table[0], NONE], info=help_text, elem_classes=[]
                )
        return updates


def _view(shown: Preview) -> Html:
    parts: list[str] = []
    if shown.table:
        header, *rows = shown.table
        parts.append(table(header, [[tag("span", _clipped(cell), css="reply wide") for cell in row] for row in rows]))
    if shown.prompt:
        parts += [
            *(tag("p", text) for text in shown.notes),
            tag("p", f"The model gets exactly this, in {shown.prompt_tokens} tokens:", css="muted"),
            tag("div", shown.prompt, css="exact"),
        ]
    return tag("div", *parts, css="card") if parts else Html("")


def _clipped(cell: str) -> str:
    return cell if len(cell) <= 200 else cell[:200] + "…"
