"""The engine thread: it runs the queue, one worker process at a time."""

import logging
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from filelock import FileLock, Timeout

from grpo_lab.core.failures import Failure, explain_exit
from grpo_lab.process.children import start_module, stop_and_wait
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import ACTIVE
from grpo_lab.runs.store import RunStore

POLL_SECONDS = 0.5


class EngineThread(threading.Thread):
    """Any number may share a store: one holds its lock and runs the queue, and another takes over after it.

    With `until`, the thread ends once those runs have, and leaves the rest of the queue.
    """

    def __init__(
        self, store: RunStore, until: Sequence[Run] = (), before_launch: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name="engine", daemon=True)
        self.store = store
        self.until = until
        self.before_launch = before_launch
        self._closing = threading.Event()

    def close(self) -> None:
        """Returns once any worker of ours has saved a checkpoint and ended."""
        self._closing.set()
        self.join()

    def run(self) -> None:
        while self._wanted():
            with suppress(Timeout), FileLock(self.store.home / "engine.lock", timeout=POLL_SECONDS):
                self.store.clear_leftovers()
                while self._wanted():
                    try:
                        self._run_next()
                    except OSError:  # such as a full disk, which may clear: the queue must outlive it
                        logging.getLogger(__name__).exception("Could not run the queue")
                        self._closing.wait(10 * POLL_SECONDS)

    def _wanted(self) -> bool:
        has_work = not self.until or any(run.status().state in ACTIVE for run in self.until)
        return has_work and not self._closing.is_set()

    def _run_next(self) -> None:
        queue = self.store.queue()
        if not queue or queue[0].status().state != "queued":
            self._closing.wait(POLL_SECONDS)
            return
        run = queue[0]
        attempt = run.status().attempt
        if self.before_launch:
            self.before_launch()
        with run.worker_log.open("ab") as log:
            worker = start_module("grpo_lab.training.worker", str(run.folder), stdout=log, stderr=subprocess.STDOUT)
        while worker.poll() is None and not self._closing.wait(POLL_SECONDS / 5):
            pass
        stop_and_wait(worker)
        if worker.returncode:
            _record_death(run, attempt, worker.returncode)


def _record_death(run: Run, attempts_before: int, code: int) -> None:
    with run.editing_status() as status:
        never_began = status.state == "queued" and status.attempt == attempts_before
        if never_began and code > 0:
            status.state = "failed"
            status.failure = Failure(
                cause=f"The worker could not start (exit code {code}).",
                remedy="Its log has the details. Reinstall GRPO Lab if a module is missing, then resume.",
            )
        elif never_began or (status.failure and status.failure.kind == "killed"):
            status.state, status.failure = "interrupted", explain_exit(code)
