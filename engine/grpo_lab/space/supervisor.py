"""Looking after a Space: backups, resuming, staying awake, and the end of the queue.

Each has a thread, so that a long upload cannot let the Space fall asleep and a dead Hub cannot hold up a resume.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import httpx
from huggingface_hub import HfApi, get_token

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.core.redaction import redact
from grpo_lab.hub.client import SILENCE_SECONDS, hub_errors
from grpo_lab.runs.store import RunStore
from grpo_lab.space.backup import Backup
from grpo_lab.space.queue_end import QueueEnd, read_ending, record_run_started
from grpo_lab.space.resuming import resume_by_itself, was_cut_short
from grpo_lab.space.status import Concern, Space, SpaceStatus, backup_request, save_status

POLL_SECONDS = 1.0
FIRST_RETRY_SECONDS = 5.0
LAST_RETRY_SECONDS = 300.0
VISIT_SECONDS = 60.0
GRACE_SECONDS = 3600  # for which a Space whose last work is not yet safe stays awake
NO_TOKEN = (
    "Runs will be lost at the next restart, as the Space has no HF_TOKEN secret. Add a token with write access under "
    "Settings, or run `grpo-lab deploy`. Either restarts the Space, so first download what you need."
)


class Supervisor:
    def __init__(self, store: RunStore, space: Space) -> None:
        self.store, self.space = store, space
        self._status = SpaceStatus()
        self._backup: Backup | None = None
        self._queue_end = QueueEnd(store, space, self._back_up)
        self._closing, self._lock = threading.Event(), threading.RLock()
        self._states: dict[str, tuple[str, str]] = {}
        self._busy_at, self._host = 0.0, ""
        loops = (self._watch_runs, self._back_up_regularly, self._keep_awake)
        self._threads = [threading.Thread(target=loop, name=loop.__name__, daemon=True) for loop in loops]

    def start(self) -> None:
        self._update()
        for thread in self._threads:
            thread.start()

    def close(self, after: Callable[[], None] = lambda: None) -> None:
        """The last backup follows `after`, in which a worker saves its checkpoint."""
        self._closing.set()
        after()
        for thread in self._threads[:2]:
            thread.join()
        with self._reporting("backup"):
            self._back_up()

    def _watch_runs(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            with self._reporting("resume"), suppress(FileNotFoundError, InputError):  # a person got there first
                self._resume_runs()
                if queue := self.store.queue():
                    self._busy_at = time.time()
                    record_run_started(self.store, queue[0].id)
                statuses = {run.id: run.status() for run in self.store.runs()}
                self._states = {run_id: (status.state, status.name) for run_id, status in statuses.items()}

    def _resume_runs(self) -> None:
        with self._lock:
            for run in self.store.runs():
                if not self._closing.is_set() and was_cut_short(run):
                    resume_by_itself(run)

    def _back_up_regularly(self) -> None:
        """At once when a run starts, ends or is deleted, and otherwise at intervals."""
        due, retry, seen, request = 0.0, FIRST_RETRY_SECONDS, self._states, backup_request(self.store)
        while not self._closing.is_set():
            if time.monotonic() >= due or seen != self._states or request.exists():
                seen = self._states
                with self._reporting("backup"):
                    request.unlink(missing_ok=True)
                    self._back_up()
                with self._reporting("ending"):
                    self._queue_end.run_due_steps(self._backup.still_to_restore() if self._backup else set())
                has_failed = bool(self._status.problems.keys() & {"backup", "ending"})
                due = time.monotonic() + (retry if has_failed else self.space.backup_seconds)
                retry = min(2 * retry, LAST_RETRY_SECONDS) if has_failed else FIRST_RETRY_SECONDS
            self._closing.wait(POLL_SECONDS)

    def _back_up(self) -> None:
        if not self.space.backup_repo:
            return
        if not get_token():
            raise InputError(NO_TOKEN)
        self._backup = self._backup or Backup(self.store, self.space.backup_repo)
        began = time.time()
        self._update(activity="Backing up")
        try:
            self._backup.sync(self._on_restoring)
        finally:
            self._update(activity="")
        self._update(backed_up_at=began)

    def _on_restoring(self, run_id: str) -> None:
        self._resume_runs()  # those restored so far, before this one can take their place in the queue
        self._update(activity=f"Restoring {run_id}")

    def _keep_awake(self) -> None:
        """Sleep counts from the last request. Unlike changing the sleep time, this cannot outlast a crash and bill."""
        while not self._closing.wait(VISIT_SECONDS):
            with self._reporting("awake"):
                is_unsaved = self.space.backup_repo and (self._status.backed_up_at or 0) < self._busy_at
                has_loose_ends = is_unsaved or read_ending(self.store).runs
                idle = time.time() - self._busy_at
                if idle < VISIT_SECONDS or (has_loose_ends and idle < GRACE_SECONDS):
                    self._visit()

    def _visit(self) -> None:
        token = get_token()
        with hub_errors(self.space.id, "Until that clears, the Space may fall asleep during a run."):
            self._host = self._host or str(HfApi().space_info(self.space.id, timeout=SILENCE_SECONDS).host)
            answer = httpx.get(self._host, headers={"Authorization": f"Bearer {token}"} if token else {}, timeout=30)
        if answer.is_error:
            raise InputError(f"The Space's own address answered {answer.status_code}. Check that HF_TOKEN can read it.")

    @contextmanager
    def _reporting(self, concern: Concern) -> Iterator[None]:
        """Whatever goes wrong is shown in the app, and the loop goes on."""
        problem = None
        try:
            yield
        except LabError as error:
            problem = redact(str(error))
        except Exception as error:
            problem = redact(f"{type(error).__name__}: {error}. It is tried again by itself.")
        with self._lock:
            if problem != self._status.problems.get(concern):
                problems = {key: text for key, text in self._status.problems.items() if key != concern}
                if problem:
                    problems[concern] = problem
                    logging.getLogger(__name__).warning("%s", problem)
                self._update(problems=problems)

    def _update(self, **changes: object) -> None:
        with self._lock, suppress(OSError, LabError):  # a full disk must not end a loop
            self._status = self._status.model_copy(update=changes)
            save_status(self.store, self._status)
