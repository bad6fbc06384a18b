"""Publish: push, download or save the selected run, as its adapter or as a merged model."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.hub.export import check_exportable, default_name, export_to_folder, export_to_zip
from grpo_lab.hub.push import PushNeedsConsent, push_run, step_in_words
from grpo_lab.runs.choices import step_named, trained_steps
from grpo_lab.runs.run import Run
from grpo_lab.space.status import this_space
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.downloads import SAVE
from grpo_lab_ui.web.form.labels import in_page_words
from grpo_lab_ui.web.markup import Html, join, note, tag
from grpo_lab_ui.web.run_scope import RunScope, Values, problem_note
from grpo_lab_ui.web.run_words import recommendation, steps_taken
from grpo_lab_ui.web.selection import named_run
from grpo_lab_ui.web.space_panel import build_panel

Work = Callable[[Run, str, Values], Iterator[Values]]  # gets the run, the checkpoint and the form's values
REFRESH_SECONDS = 5
FORMS = {False: [("Adapter", False), ("Merged model", True)], True: [("As trained", False), ("16-bit", True)]}
WRAPS: dict[str, Any] = {"min_width": 260}  # to a line of its own on a phone
NOTHING_YET = note("Nothing to publish yet. A run can be exported once it has saved trained weights.")
CONTENTS = (
    "An export has the weights, tokenizer, config, curves, metrics and a model card. It is reloaded with plain "
    "transformers and PEFT, and compared with the trained model, before it goes anywhere."
)


def build(context: Context, tab: gr.Tab) -> None:
    _Publish(context, tab).listen()
    build_panel(context, tab)


class _Publish:
    def __init__(self, context: Context, tab: gr.Tab) -> None:
        self.context = context
        self.summary = gr.HTML(note("Loading…"), elem_id="publish-summary")
        with gr.Column(visible=False) as self.form:
            self._lay_out_form()
        self.outcome = gr.HTML(elem_id="publish-outcome")
        self.agree = gr.Button("Replace it", variant="stop", visible=False)
        self.asked_about = gr.State()  # the repository and the checkpoint that a press of `agree` is for
        self.drawn = gr.State({})  # what this browser was last told
        self.file = gr.File(elem_classes="unseen")
        self.buttons = (self.push, self.download, self.save)
        self.scope = RunScope(context, tab, self.outcome, keeping=[self.token, self.file])

    def _lay_out_form(self) -> None:
        on_a_space = this_space() is not None
        with gr.Row():
            info = "Trained is the last step, and start is from before GRPO."
            self.checkpoint = gr.Dropdown([], label="Checkpoint", info=info, allow_custom_value=True, **WRAPS)
            info = "A merged model is larger, and loads without PEFT."
            self.merged = gr.Radio(FORMS[False], value=False, label="Form", info=info, **WRAPS)
        with gr.Row():
            info = "A name, or owner/name. It is created if need be."
            self.repo = gr.Textbox("", label="Repository", info=info, max_lines=1, **WRAPS)
            fallback = "the Space's HF_TOKEN" if on_a_space else "this machine's sign-in"
            info = f"Never stored. Empty uses {fallback}."
            self.token = gr.Textbox("", label="Hugging Face token", type="password", info=info, **WRAPS)
        self.private = gr.Checkbox(True, label="Private: only you and your organisation can see it", container=False)
        with gr.Row():
            self.push = gr.Button("Push to the Hub", variant="primary", size="lg", scale=2, **WRAPS)
            self.download = gr.Button("Download as a zip", **WRAPS)
        with gr.Row(visible=not on_a_space):  # whose disk is out of reach, and wiped
            info = "A new one, on the machine that runs the app."
            self.folder = gr.Textbox("", label="Folder", info=info, max_lines=1, scale=2, **WRAPS)
            self.save = gr.Button("Save to this folder", elem_classes="beside-field", **WRAPS)

    def listen(self) -> None:
        scope = self.scope
        scope.tie(
            [self.outcome, self.agree, self.asked_about], to=[self.checkpoint, self.merged, self.repo, self.private]
        )
        scope.refresh.trigger_every(REFRESH_SECONDS)
        scope.draw(self._draw, [self.drawn])
        scope.on([self.push.click], partial(self._export, self._push), [self.drawn, self.token])
        scope.on([self.agree.click], self._push_as_agreed, [self.drawn, self.token, self.asked_about])
        scope.on([self.save.click], partial(self._export, self._save), [self.drawn, self.folder])
        downloading = scope.on([self.download.click], partial(self._export, self._download), [self.drawn])
        downloading.success(None, self.file, js=SAVE)

    def _draw(self, values: Values) -> Values:
        try:
            run = named_run(self.context, values[self.context.selected])
            names = _exportable_names(run) if run else []
        except LabError as error:
            return self.scope.cleared() | {self.summary: problem_note(error)}
        if not (run and names):
            return {self.summary: NOTHING_YET, self.form: gr.update(visible=False), self.drawn: {}}
        default = run.config.default_checkpoint if run.config.default_checkpoint in names else names[0]
        chosen, earlier = values[self.checkpoint] or default, values[self.drawn]
        try:
            step = step_named(run, chosen)
            summary = _summary(run, chosen, step)
        except LabError as error:
            step, summary = None, problem_note(error)
        suggested = default_name(run, values[self.merged])
        now = {"names": names, "steps": {chosen: step}, "suggested": suggested}
        updates = {self.summary: summary, self.drawn: now}
        if not earlier:
            updates[self.form] = gr.update(visible=True)
            updates[self.merged] = gr.update(choices=FORMS[run.config.lora.all_weights])
        if not values[self.checkpoint]:
            updates[self.checkpoint] = gr.update(choices=names, value=chosen)
        elif names != earlier.get("names"):
            updates[self.checkpoint] = gr.update(choices=names)
        if suggested != earlier.get("suggested") and values[self.repo] in ("", earlier.get("suggested")):
            updates[self.repo] = suggested
        return updates

    def _export(self, work: Work, values: Values) -> Iterator[Values]:
        waiting = note("Exporting and checking. A large model takes some minutes.", "plain")
        yield self._outcome(waiting, enabled=False) | {self.file: None}
        try:
            run, name = self.context.store.get(values[self.context.selected] or ""), values[self.checkpoint] or ""
            check_exportable(run, name)
            # The step that the page shows, though a run in progress may have saved a later one since.
            step = values[self.drawn].get("steps", {}).get(name)
            yield from work(run, f"step {step}" if step else name, values)
        except LabError as error:
            yield self._telling(values, in_page_words(error), kind="bad")
        except Exception:
            yield self._outcome(note("That failed unexpectedly. The app's log has the details.", "bad"))
            raise

    def _push(self, run: Run, checkpoint: str, values: Values, agreed_repo: str | None = None) -> Iterator[Values]:
        typed, private = values[self.repo].strip(), values[self.private]
        request = (private, values[self.token].strip() or None, checkpoint, values[self.merged])
        try:
            url, manifest = push_run(run, agreed_repo or typed, *request, replace=bool(agreed_repo))
        except PushNeedsConsent as question:
            label = f"Replace what {typed} holds" if question.replaces_files else f"Push, and make {typed} public"
            yield self._telling(values, f"Nothing has been pushed. {question}", kind="bad") | {
                self.agree: gr.update(value=label, visible=True),
                self.asked_about: (question.repo_id, checkpoint),
            }
            return
        link = Html(f'<a href="{escape(url)}" target="_blank" rel="noopener">{escape(url)}</a>')
        what = f", which is {'private' if private else 'public'}: {step_in_words(manifest.step)} of {run.id}."
        yield self._telling(values, join("Pushed to ", link, what), manifest.summary())

    def _push_as_agreed(self, values: Values) -> Iterator[Values]:
        """The question goes when the form changes, and with it the consent."""
        if values[self.asked_about]:
            repo_id, checkpoint = values[self.asked_about]
            yield from self._export(lambda run, *_: self._push(run, checkpoint, values, repo_id), values)

    def _save(self, run: Run, checkpoint: str, values: Values) -> Iterator[Values]:
        folder = values[self.folder].strip()
        if not folder:
            raise InputError("Name a folder first.")
        manifest = export_to_folder(run, Path(folder), checkpoint, values[self.merged])
        where = Path(folder).expanduser().resolve()
        yield self._telling(
            values, f"Saved to {where}: {step_in_words(manifest.step)} of {run.id}.", manifest.summary()
        )

    def _download(self, run: Run, checkpoint: str, values: Values) -> Iterator[Values]:
        with tempfile.TemporaryDirectory() as scratch:  # Gradio has copied the file by the time that this resumes
            file, manifest = export_to_zip(run, Path(scratch), checkpoint, values[self.merged])
            yield self._telling(values, file.name, manifest.summary()) | {self.file: str(file)}

    def _telling(self, values: Values, news: str, details: str = "", kind: str = "good") -> Values:
        """An export goes on when the person moves to something else, and its end then comes as a passing message."""
        if not self.scope.is_current(values):
            (gr.Info if kind == "good" else gr.Warning)(str(join(news)), duration=None)
        return self._outcome(note(join(news, f"\n{details}" if details else ""), kind))

    def _outcome(self, message: str, enabled: bool = True) -> Values:
        buttons = {button: gr.update(interactive=enabled) for button in self.buttons}
        return {self.outcome: message, self.agree: gr.update(visible=False), self.asked_about: None, **buttons}


def _exportable_names(run: Run) -> list[str]:
    names = list(trained_steps(run))
    is_supervised_only = bool(names) and not run.saved_step()
    return [*names, "start"] if run.start_is_trained and not is_supervised_only else names


def _summary(run: Run, name: str, step: int) -> Html:
    if step == 0 and not run.start_is_trained:
        check_exportable(run, name)  # which says why the base model is not exported
    evaluation = stored_evaluation(run, name)
    return tag(
        "div",
        tag("h3", f"{run.label()}, after {steps_taken(run, step)}"),
        tag("p", evaluation.headline() if evaluation else "This checkpoint has not been judged in Evaluate."),
        tag("p", recommendation(run)),
        tag("p", CONTENTS, css="muted"),
        css="card",
    )
