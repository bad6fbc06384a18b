"""Preflight in the form: a button beside Start, the report, and its remedies in one click."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from grpo_lab.core.errors import LabError
from grpo_lab.diagnosis.check import DoesNotFit, check
from grpo_lab.diagnosis.findings import Finding, as_overrides
from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.runs.status import phase_and_count
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.form.settings_form import SettingsForm
from grpo_lab_ui.web.markup import note
from grpo_lab_ui.web.run_views import findings_view, preflight_view


class CheckPanel:
    def __init__(self, context: Context, form: SettingsForm, button: gr.Button) -> None:
        self.context, self.form, self.button = context, form, button
        self.view = gr.HTML(elem_id="preflight")
        self.apply = gr.Button("Apply those settings", visible=False)
        self.changes = gr.State({})

    @property
    def cleared(self) -> dict[Any, Any]:
        return self._showing("", [])

    def connect(self) -> None:
        """Once the whole form is laid out."""
        outputs, quiet = [*self.form.outputs, *self.cleared], self.context.QUIET
        self.button.click(self._check, self.form.inputs, outputs, **quiet)
        self.apply.click(self._apply, self.form.inputs | {self.changes}, outputs, **quiet)

    def _check(self, values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        yield self.form.marked_with({}, values) | self._showing(note("Checking…", "plain"), [])
        try:
            config = self.form.read(values)
            self.context.inference.give_up_gpu()
            for news in check(self.context.store, config):
                if isinstance(news, Preflight):
                    yield self._showing(preflight_view(news), news.findings)
                else:
                    yield {self.view: note(f"Checking. {phase_and_count(news)}…", "plain")}
        except DoesNotFit as error:
            yield self._showing(findings_view([error.finding]), [error.finding])
        except LabError as error:
            yield self.form.refusing(error, values) | {self.view: note(str(error), "bad")}

    def _showing(self, view: str, findings: list[Finding]) -> dict[Any, Any]:
        changes = {key: value for finding in findings for key, value in finding.changes.items()}
        return {self.view: view, self.changes: changes, self.apply: gr.update(visible=bool(changes))}

    def _apply(self, values: dict[Any, Any]) -> dict[Any, Any]:
        changes = values[self.changes]
        done = note(f"Applied {', '.join(as_overrides(changes))}. Check again, or start.", "good")
        return self.form.changed(changes, values) | self._showing(done, [])
