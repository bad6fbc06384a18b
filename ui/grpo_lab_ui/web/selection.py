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
    def check(run_id: str | None) -> Any:
        if not run_id or exists(context, run_id):
            return gr.skip()
        gr.Warning(escape(_why_gone(context, run_id)))
        choices = run_choices(context.store)
        return gr.update(choices=choices, value=choices[0][1] if choices else None)

    timer = gr.Timer(VISITORS_CHECK_SECONDS if context.for_visitors else CHECK_SECONDS)
    gr.on([timer.tick, context.open_tab.change], check, context.selected, context.selected, **context.QUIET)


def _why_gone(context: Context, run_id: str) -> str:
    if context.for_visitors:
        return "That run is not published any more."
    return f"There is no run {run_id}. It may have been deleted."
