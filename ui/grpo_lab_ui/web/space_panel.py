"""On a Space: the state of the backups, and what to do when the queue ends."""

import time
from typing import Any

import gradio as gr

from grpo_lab.runs.status import duration
from grpo_lab.runs.store import RunStore
from grpo_lab.space.queue_end import Push, editing_ending, read_ending
from grpo_lab.space.status import Concern, Space, backup_request, read_status, this_space
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.markup import Html, note, tag

REFRESH_SECONDS = 3
CSS = "#backup-line { order: -1; }"
PUSHES = [("Nothing", "nothing"), ("The adapters", "adapter"), ("Merged models", "merged")]
PROBLEM_TITLES: dict[Concern, str] = {
    "backup": "The backup failed.",
    "resume": "A run could not be resumed.",
    "awake": "The Space cannot be kept awake.",
    "ending": "The push or the pause failed.",
}


def build_panel(context: Context, tab: gr.Tab) -> None:
    if not (space := this_space()):
        return
    store = context.store
    report = gr.HTML(elem_id="space-report")
    push = gr.Radio(
        PUSHES,
        value="nothing",
        label="When the queue ends, push",
        info="Each finished run, to a private repository of its own.",
    )
    pause = gr.Checkbox(label="Then pause the Space", info="After a last backup. Billing stops until you restart it.")
    now = gr.Button("Back up now", visible=bool(space.backup_repo))

    def open_panel() -> tuple[Html, Push, bool]:
        ending = read_ending(store)
        return _report(store, space), ending.push, ending.pause

    def choose(pushed: Push, pauses: bool) -> None:
        with editing_ending(store) as ending:
            ending.push, ending.pause = pushed, pauses
            ending.runs = ending.runs if ending.is_wanted else []
        backup_request(store).touch()

    def refresh(shown: str | None) -> Any:
        return _report(store, space) if shown == tab.label else gr.skip()

    tab.select(open_panel, outputs=[report, push, pause], **context.QUIET)
    gr.Timer(REFRESH_SECONDS).tick(refresh, context.open_tab, report, **context.QUIET)
    gr.on([push.input, pause.input], choose, [push, pause], trigger_mode="always_last", **context.QUIET)
    now.click(lambda: backup_request(store).touch(), **context.QUIET)


def add_backup_line(page: gr.Blocks, store: RunStore, space: Space) -> None:
    """Above the tabs, so that a failing backup is seen from each."""

    def line() -> Html:
        if problems := read_status(store).problems:
            return note(f"{' '.join(PROBLEM_TITLES[concern] for concern in problems)} Publish says why.", "bad")
        return tag("p", _last_backup(store, space), css="muted")

    with page:
        shown = gr.HTML(elem_id="backup-line")
        gr.on([page.load, gr.Timer(REFRESH_SECONDS).tick], line, outputs=shown, **Context.QUIET)


def _last_backup(store: RunStore, space: Space) -> str:
    status = read_status(store)
    if not space.backup_repo:
        return "Backups are off: a restart loses every run."
    activity = f" {status.activity}…" if status.activity else ""
    if status.backed_up_at is None:
        return f"No backup since the Space started.{activity}"
    clock = time.strftime("%H:%M UTC", time.gmtime(status.backed_up_at))
    return f"Last backup: {duration(max(0, time.time() - status.backed_up_at))} ago, at {clock}.{activity}"


def _report(store: RunStore, space: Space) -> Html:
    where = f"Runs are kept in the private dataset {space.backup_repo}, and come back and resume after a restart. "
    return tag(
        "div",
        tag("h3", "This Space"),
        tag("p", _last_backup(store, space)),
        *(note(f"{PROBLEM_TITLES[concern]} {text}", "bad") for concern, text in read_status(store).problems.items()),
        *(tag("p", line) for line in read_ending(store).outcome),
        tag("p", where if space.backup_repo else "", "The Space stays awake while a run is going.", css="muted"),
        css="card",
    )
