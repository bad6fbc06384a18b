"""What a Space does when its queue ends: push the runs and then pause, but never before the runs are safe.

The owner's choice, the `Ending`, is kept among the runs and backed up, so it outlasts a restart.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from grpo_lab.core.errors import LabError
from grpo_lab.core.files import write_text
from grpo_lab.hub.client import connect, hub_errors
from grpo_lab.hub.export import default_name
from grpo_lab.hub.push import push_run
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore
from grpo_lab.space.resuming import was_cut_short
from grpo_lab.space.status import Space

ENDING_FILE = "when_the_queue_ends.json"
Push = Literal["nothing", "adapter", "merged"]
PUSH_ATTEMPTS = 3


class Ending(BaseModel, validate_assignment=True):
    push: Push = "nothing"
    pause: bool = False
    runs: list[str] = []  # that have had their turn since the queue last ended, the latest last
    outcome: list[str] = []  # of the last time

    @property
    def is_wanted(self) -> bool:
        return self.pause or self.push != "nothing"


def read_ending(store: RunStore) -> Ending:
    file = store.folder / ENDING_FILE
    return Ending.model_validate_json(file.read_bytes()) if file.exists() else Ending()


@contextmanager
def editing_ending(store: RunStore) -> Iterator[Ending]:
    with FileLock(store.home / "ending.lock"):
        ending = read_ending(store)
        yield ending
        write_text(store.folder / ENDING_FILE, ending.model_dump_json(indent=2))


def record_run_started(store: RunStore, run_id: str) -> None:
    ending = read_ending(store)
    if ending.is_wanted and ending.runs[-1:] != [run_id]:
        with editing_ending(store) as ending:
            ending.runs = [*(each for each in ending.runs if each != run_id), run_id]


class QueueEnd:
    def __init__(self, store: RunStore, space: Space, back_up: Callable[[], None]) -> None:
        self.store, self.space, self.back_up = store, space, back_up
        self._pushed: dict[str, str] = {}
        self._failed_pushes, self._pause_is_due = 0, False

    def run_due_steps(self, still_to_restore: set[str]) -> None:
        """Does whatever is due. After an error, call it again."""
        run_ids = read_ending(self.store).runs
        if self._is_busy() or still_to_restore.intersection(run_ids):
            self._pause_is_due = False
            return
        if run_ids:
            self._end(run_ids)
        if self._pause_is_due and read_ending(self.store).pause:
            self.back_up()  # with the ending marked as done, or the Space would pause again on waking
            if not self._is_busy():
                with hub_errors(self.space.id, "It is tried again by itself, and the Space's Settings can pause it."):
                    connect("Pausing").pause_space(self.space.id)
        self._pause_is_due = False

    def _is_busy(self) -> bool:
        return bool(self.store.queue()) or any(map(was_cut_short, self.store.runs()))

    def _end(self, run_ids: list[str]) -> None:
        ending, runs = read_ending(self.store), [self.store.find(run_id) for run_id in run_ids]
        finished = [run for run in runs if run and run.status().state == "finished" and ending.push != "nothing"]
        outcome = [f"The queue ended on {time.strftime('%d %B at %H:%M UTC', time.gmtime())}."]
        outcome += [self._push(run, ending.push == "merged") for run in finished]
        is_attended = runs[-1] is None or runs[-1].stop_requested
        is_safe = bool(self.space.backup_repo) or self._pushed.keys() >= set(run_ids)
        if ending.pause and (is_attended or not is_safe):
            why = "someone stopped the last run" if is_attended else "backups are off and not every run was pushed"
            outcome.append(f"The Space was not paused, as {why}.")
        with editing_ending(self.store) as ending:
            ending.runs, ending.outcome = [each for each in ending.runs if each not in run_ids], outcome
        self._pushed, self._failed_pushes, self._pause_is_due = {}, 0, is_safe and not is_attended

    def _push(self, run: Run, merged: bool) -> str:
        repo = f"{self.space.id.partition('/')[0]}/{default_name(run, merged)}"
        try:
            if run.id not in self._pushed:
                self._pushed[run.id] = push_run(run, repo, merged=merged)[0]
        except LabError as error:
            self._failed_pushes += 1
            if self._failed_pushes < PUSH_ATTEMPTS:
                raise
            return f"Run {run.id} was not pushed. {error}"
        return f"Run {run.id} was pushed to {self._pushed[run.id]}"
