"""Publish: push, download or save the selected run, as its adapter or as a merged model."""

import tempfile
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.hub.client import NeedsConsent
from grpo_lab.hub.export import default_name, export_to_folder, export_to_zip
from grpo_lab.hub.push import push_run
from grpo_lab.runs.choices import trained_steps
from grpo_lab.runs.run import Run
from grpo_lab.space.status import this_space
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.downloads import SAVE
from grpo_lab_ui.web.markup import Html, join, note, tag
from grpo_lab_ui.web.space_panel import build_panel

Values = dict[Any, Any]
FORMS = {False: [("Adapter", False), ("Merged model", True)], True: [("As trained", False), ("16-bit", True)]}
WRAPS: dict[str, Any] = {"min_width": 260}  # to a line of its own on a phone
CONTENTS = (
    "An export has the weights, tokenizer, config, curves, metrics and a model card. It is reloaded with plain "
    "transformers and PEFT, and compared with the trained model, before it goes anywhere."
)


def build(context: Context, tab: gr.Tab) -> None:
    publish = _Publish(context, tab)
    publish.listen()
    build_panel(context, tab)


class _Publish:
    def __init__(self, context: Context, tab: gr.Tab) -> None:
        self.context, self.tab, self.suggested = context, tab, gr.State("")
        self.summary = gr.HTML(elem_id="publish-summary")
        on_a_space = this_space() is not None
        with gr.Row():
            self.checkpoint = gr.Dropdown(
                [],
                label="Checkpoint",
                info="Trained is the last step; best won on validation.",
                allow_custom_value=True,
                **WRAPS,
            )
            self.merged = gr.Radio(
                FORMS[False],
                value=False,
                label="Form",
                info="A merged model is larger, and loads without PEFT.",
                **WRAPS,
            )
        with gr.Row():
            self.repo = gr.Textbox(
                "", label="Repository", info="A name, or owner/name. It is created if need be.", max_lines=1, **WRAPS
            )
            fallback = "the Space's HF_TOKEN" if on_a_space else "this machine's sign-in"
            self.token = gr.Textbox(
                "", label="Hugging Face token", type="password", info=f"Never stored. Empty uses {fallback}.", **WRAPS
            )
        self.private = gr.Checkbox(True, label="Private: only you and your organisation can see it", container=False)
        with gr.Row():
            self.push = gr.Button("Push to the Hub", variant="primary", size="lg", interactive=False, scale=2, **WRAPS)
            self.download = gr.Button("Download as a zip", interactive=False, **WRAPS)
        with gr.Row(visible=not on_a_space):  # whose disk is out of reach, and wiped
            self.folder = gr.Textbox(
                "", label="Folder", info="A new one, on the machine that runs the app.", scale=2, **WRAPS
            )
            self.save = gr.Button("Save to this folder", interactive=False, elem_classes="beside-field", **WRAPS)
        self.outcome = gr.HTML(elem_id="publish-outcome")
        self.replace = gr.Button("Replace it", variant="stop", visible=False)
        self.file = gr.File(elem_classes="unseen")
        self.asked_about = gr.State()  # what a press of Replace agrees to
        self.buttons = (self.push, self.download, self.save)

    def listen(self) -> None:
        context, quiet = self.context, self.context.QUIET
        chosen = {context.selected, self.checkpoint, self.merged}
        shown = [self.outcome, self.replace, *self.buttons]
        context.refreshes[self.tab.label].listen(
            self._describe,
            {*chosen, self.repo, self.suggested},
            [*shown, self.summary, self.checkpoint, self.merged, self.repo, self.suggested],
            also_on=[self.checkpoint.input, self.merged.input],
        )
        destination = {*chosen, self.repo, self.token, self.private}
        self.push.click(self._showing(self._push), destination, [*shown, self.asked_about], **quiet)
        self.replace.click(
            self._showing(self._push), {*destination, self.asked_about}, [*shown, self.asked_about], **quiet
        )
        self.save.click(self._showing(self._save), {*chosen, self.folder}, shown, **quiet)
        self.download.click(self._showing(self._download), chosen, [*shown, self.file], **quiet).success(
            None, self.file, js=SAVE
        )

    def _describe(self, values: Values) -> Values:
        run, earlier = self.context.find(values[self.context.selected]), values[self.suggested]
        if run is None or not run.checkpoints():
            empty = note("Nothing to publish yet. A run can be exported once it has saved a GRPO checkpoint.")
            return {self.summary: empty, **self._outcome("", enabled=False)}
        steps, name = trained_steps(run), default_name(run, values[self.merged])
        chosen = values[self.checkpoint] if values[self.checkpoint] in steps else "trained"
        evaluation = stored_evaluation(run, chosen)
        card = tag(
            "div",
            tag("h3", f"Step {steps[chosen]} of {run.id}"),
            tag("p", evaluation.verdict() if evaluation else "This checkpoint has not been judged in Evaluate."),
            tag("p", CONTENTS, css="muted"),
            css="card",
        )
        updates = {
            self.summary: card,
            self.suggested: name,
            self.checkpoint: gr.update(choices=list(steps), value=chosen),
            self.merged: gr.update(choices=FORMS[run.config.lora.all_weights]),
        }
        updates |= {} if name == earlier else self._outcome("")
        updates |= {button: gr.update(interactive=True) for button in self.buttons}
        return updates | ({self.repo: name} if values[self.repo] in ("", earlier) else {})

    def _showing(self, work: Callable[[Run, Values], Iterator[Values]]) -> Callable[[Values], Iterator[Values]]:
        def handle(values: Values) -> Iterator[Values]:
            waiting = note("Exporting and checking. A large model takes some minutes.", "plain")
            yield self._outcome(waiting, enabled=False) | ({self.file: None} if work == self._download else {})
            try:
                yield from work(self.context.store.get(values[self.context.selected] or ""), values)
            except LabError as error:
                yield self._outcome(note(str(error), "bad"))
            except Exception:
                yield self._outcome(note("That failed unexpectedly. The app's log has the details.", "bad"))
                raise

        return handle

    def _push(self, run: Run, values: Values) -> Iterator[Values]:
        repo, token = values[self.repo].strip(), values[self.token].strip() or None
        request = (values[self.private], token, values[self.checkpoint], values[self.merged])
        try:
            url, manifest = push_run(run, repo, *request, replace=values.get(self.asked_about) == (run.id, repo))
        except NeedsConsent as question:
            asking = {self.replace: gr.update(value=f"Replace what {repo} holds", visible=True)}
            yield self._outcome(note(str(question), "bad")) | asking | {self.asked_about: (run.id, repo)}
        else:
            link = Html(f'<a href="{escape(url)}" target="_blank" rel="noopener">{escape(url)}</a>')
            yield self._outcome(note(join("Pushed to ", link, f"\n{manifest.summary()}"), "good"))

    def _save(self, run: Run, values: Values) -> Iterator[Values]:
        if not (folder := values[self.folder].strip()):
            raise InputError("Name a folder first.")
        manifest = export_to_folder(run, Path(folder), values[self.checkpoint], values[self.merged])
        yield self._outcome(note(f"Saved to {Path(folder).expanduser().resolve()}\n{manifest.summary()}", "good"))

    def _download(self, run: Run, values: Values) -> Iterator[Values]:
        with tempfile.TemporaryDirectory() as scratch:  # Gradio has copied the file by the time that this resumes
            file, manifest = export_to_zip(run, Path(scratch), values[self.checkpoint], values[self.merged])
            yield self._outcome(note(f"{file.name}\n{manifest.summary()}", "good")) | {self.file: str(file)}

    def _outcome(self, message: str, enabled: bool = True) -> Values:
        buttons = {button: gr.update(interactive=enabled) for button in self.buttons}
        return {self.outcome: message, self.replace: gr.update(visible=False), **buttons}
