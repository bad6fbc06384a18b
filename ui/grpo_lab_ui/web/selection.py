"""The selected run, which another browser or the command line can delete, and its owner can hide from visitors."""

from html import escape
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.context import Context, run_choices

CHECK_SECONDS = 4
VISITORS_CHECK_SECONDS = 20  # each check counts against their allowance of requests


def named_run(context: Context, run_id: str | None) -> Run | None:
    """None only if no run is named. One that is gone is an error, so that nothing else stands in for it."""
    run = context.find(run_id)
    if run_id and run is None:
        raise InputError(_why_gone(context, run_id))
    return run


def exists(context: Context, run_id: str | None) -> bool:
    try:
        return context.find(run_id) is not None
    except LabError:  # it is there, but cannot be opened
        return True


def leave_runs_that_go(context: Context) -> None:
    """For the newest run. An owner's page that has had no run at all also takes the first that appears."""
    had_none = gr.State(False)  # rather than having yet to choose, as while the page loads

    def check(run_id: str | None, was_empty: bool) -> Any:
        if run_id and exists(context, run_id):
            return gr.skip()
        choices = run_choices(context.store)
        if run_id:
            gr.Warning(escape(_why_gone(context, run_id)))
        elif context.for_visitors or not (was_empty and choices):
            return {had_none: not choices}
        newest = choices[0][1] if choices else None
        return {context.selected: gr.update(choices=choices, value=newest, label="Run"), had_none: not choices}

    timer = gr.Timer(VISITORS_CHECK_SECONDS if context.for_visitors else CHECK_SECONDS)
    fields = [context.selected, had_none]
    gr.on([timer.tick, context.open_tab.change], check, fields, fields, **context.QUIET)


def _why_gone(context: Context, run_id: str) -> str:
    if context.for_visitors:
        return "That run is not published any more."
    return f"There is no run {run_id}. It may have been deleted."
