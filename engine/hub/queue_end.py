"""Pushing the queue's runs and then pausing the Space, but never before the runs are safe."""

import time
from collections.abc import Callable

from engine.errors import LabError
from engine.hub.client import connect, hub_errors
from engine.hub.ending import editing_ending, read_ending
from engine.hub.exporter import default_name
from engine.hub.push import push_run
from engine.hub.resuming import was_cut_short
from engine.hub.space import Space
from engine.runs.run import Run
from engine.runs.store import RunStore

PUSH_ATTEMPTS = 3


class QueueEnd:
    def __init__(self, store: RunStore, space: Space, back_up: Callable[[], None]) -> None:
        self.store, self.space, self.back_up = store, space, back_up
        self._pushed: dict[str, str] = {}
        self._failed_pushes, self._pause_is_due = 0, False

    def carry_on(self, still_to_restore: set[str]) -> None:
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
