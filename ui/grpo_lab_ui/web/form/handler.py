"""The form's one handler: a state and an action in, and the next state and its HTML out."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from grpo_lab.config.loading import preset_names
from grpo_lab.core.errors import InputError
from grpo_lab.inference.client import Inference
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.form.draft import SOURCE_KEYS, Draft
from grpo_lab_ui.web.form.jobs import as_lab_error
from grpo_lab_ui.web.form.stages import NEW_STAGE, stage_rows
from grpo_lab_ui.web.form.storage import DraftFolder, FormState
from grpo_lab_ui.web.form.view import plan_page, ways_page
from grpo_lab_ui.web.form.work import DraftWork


class Action(BaseModel):
    """What a control in static/train/ sends."""

    name: str
    key: str = ""
    value: Any = ""
    is_upload: bool = False  # the value is then the path that Gradio gave the file


class TrainForm:
    def __init__(self, store: RunStore, inference: Inference) -> None:
        self.store = store
        self.folder = DraftFolder(store.home)
        self.work = DraftWork(store, inference, self.folder)

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """The state travels as text, which a browser cannot round or reorder. A new page has none yet."""
        sent = request.get("state")
        before = FormState.model_validate_json(sent) if sent else self.folder.load()
        action = Action.model_validate(request["action"])
        try:
            state = self._after(before, action)
        except Exception as error:
            state = before.model_copy(update={"notice": str(as_lab_error(error))})
        state, started = self._after_start(state)
        if state != before:
            self.folder.save(state)
        try:
            self.work.move_on(before.draft, state.draft)
            html, is_busy = self._page(state)
        except Exception as error:  # a saved draft that cannot be shown must not lock the tab
            state = state.model_copy(update={"is_choosing": True, "notice": str(as_lab_error(error))})
            html, is_busy = self._page(state)
        return {"state": state.model_dump_json(), "html": html, "busy": is_busy, "started": started}

    def _page(self, state: FormState) -> tuple[str, bool]:
        if state.draft is None or state.is_choosing:
            return ways_page(state, self.store), False
        return plan_page(state, state.draft, self.work)

    def _after(self, state: FormState, action: Action) -> FormState:
        if action.name == "poll":
            return state
        if action.name == "typing":
            self._save_unfinished(state, action)
            return state
        if action.name == "start" and self._is_starting(state):
            return state
        if action.is_upload:
            action = action.model_copy(update={"value": self.folder.keep_upload(str(action.value))})
        if action.name not in ("line", "preview"):  # whatever else it is, Start was pressed for something else
            self.work.jobs.drop(("start", state.start_id))
            state = state.model_copy(update={"start_id": "", "notice": ""})
        replacement = self._replacement(state, action)
        if replacement:
            return FormState(draft=replacement, previous=_worth_keeping(state), is_choosing=False)
        if state.draft is None:
            return state
        return state.model_copy(update=self._changes(state, state.draft, action))

    def _replacement(self, state: FormState, action: Action) -> Draft | None:
        """A whole new draft. Nothing of the last one is in it."""
        match action.name:
            case "preset":
                if action.value not in preset_names():
                    raise InputError(f"There is no preset {action.value}.")
                return Draft.of_preset(action.value)
            case "bring":
                return Draft.of_source(action.value, is_environment=action.key == "environment")
            case "clone":
                run = self.store.get(action.key)
                return _with_all(Draft.of_clone(run.config, run.label()), action.value or {}, {})
            case "undo":
                return state.previous
        return None

    def _changes(self, state: FormState, draft: Draft, action: Action) -> dict[str, Any]:
        """To the state's fields."""
        match action.name:
            case "choose":
                return {"is_choosing": True}
            case "resume":
                return {"is_choosing": False}
            case "line":
                return {"open_line": "" if state.open_line == action.key else action.key}
            case "preview":
                return {"wants_preview": True}
            case "start":
                return {"start_id": self.work.begin_start(draft)}
            case "check":
                self.work.begin_check(draft)
            case "stop_check":
                self.work.jobs.drop(("check", draft.fingerprint()))
            case "bench":
                self.work.begin_bench(draft, is_sampled=action.key == "sample")
            case "retry":
                self.work.forget_failures(draft)
            case "cancel_start":
                pass
            case _:
                edited = self._edited(draft, action)
                if edited.source != draft.source:  # which has dropped what was set for the old one
                    return {"draft": edited, "previous": _worth_keeping(state)}
                return {"draft": edited}
        return {}

    def _edited(self, draft: Draft, action: Action) -> Draft:
        chosen = self.work.chosen_for(draft)
        match action.name:
            case "set":
                return draft.with_value(action.key, action.value, chosen)
            case "tick":
                return draft.with_value(action.key, "1" if action.value else None, chosen)
            case "reset":
                return draft.without_edit(action.key)
            case "apply":
                return _with_all(draft, self.work.remedies(draft), chosen)
            case "add_stage":
                return draft.with_stages(draft.stage_rows(chosen) + stage_rows([NEW_STAGE]))
            case "remove_stage":
                rows = draft.stage_rows(chosen)
                del rows[int(action.key) - 1]
                return draft.with_stages(rows)
        raise InputError("This page is from another version of the app. Reload it.")

    def _save_unfinished(self, state: FormState, action: Action) -> None:
        """Text that is still being typed is kept for a reload, but nothing is planned or run with it."""
        if state.draft and action.key not in SOURCE_KEYS:
            typed = state.draft.with_value(action.key, action.value, self.work.chosen_for(state.draft))
            self.folder.save(state.model_copy(update={"draft": typed}))

    def _is_starting(self, state: FormState) -> bool:
        job = self.work.jobs.find(("start", state.start_id))
        return job is not None and job.error is None

    def _after_start(self, state: FormState) -> tuple[FormState, list[str]]:
        """With the ids of the runs that Start has just made. The name and the sweep were for those alone."""
        job = self.work.jobs.find(("start", state.start_id))
        if job is None or not job.result or state.draft is None:
            return state, []
        draft = state.draft.model_copy(update={"name": "", "sweep_values": "", "seeds": ""})
        run_ids = [run.id for run in job.result]
        return state.model_copy(update={"draft": draft, "start_id": "", "open_line": ""}), run_ids


def _with_all(draft: Draft, changes: Mapping[str, Any], chosen: Mapping[str, Any]) -> Draft:
    for key, value in changes.items():
        draft = draft.with_value(key, "" if value is None else value, chosen)
    return draft


def _worth_keeping(state: FormState) -> Draft | None:
    return state.draft if state.draft and state.draft.holds_work else state.previous
