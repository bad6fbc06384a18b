"""Slow work in threads, filed under what it was asked about. An answer can thus never show under another draft."""

import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from grpo_lab.core.errors import LabError, WorkError
from grpo_lab.runs.status import Progress

KEPT = 64
Key = tuple[str, str]  # the kind of work, and a fingerprint of what it is about
Work = Callable[[], Iterator[Any]]  # yields Progress and ever fuller results, and can be cancelled at each yield


class Job:
    def __init__(self, work: Work) -> None:
        self.progress: Progress | None = None
        self.result: Any = None
        self.earlier_result: Any = None  # from before the last edit, to show dimmed in the meantime
        self.error: LabError | None = None
        self.is_running = True
        self.is_cancelled = False
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def _run(self, work: Work) -> None:
        try:
            for news in work():  # leaving the loop drops the generator, which ends its child process
                if self.is_cancelled:
                    break
                if isinstance(news, Progress):
                    self.progress = news
                else:
                    self.result = news
        except Exception as error:
            self.error = as_lab_error(error)
        finally:
            self.is_running = False


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[Key, Job] = {}  # the one that was asked for longest ago is first
        self._lock = threading.Lock()

    def find(self, key: Key) -> Job | None:
        return self._jobs.get(key)

    def ensure(self, key: Key, work: Work) -> Job:
        """The job that has this key, started now if there is none."""
        with self._lock:
            job = self._jobs.pop(key, None) or Job(work)
            self._jobs[key] = job
            if len(self._jobs) > KEPT:
                self._jobs.pop(next(iter(self._jobs))).is_cancelled = True
            return job

    def forget(self, is_unwanted: Callable[[Key, Job], bool]) -> None:
        with self._lock:
            for key, job in list(self._jobs.items()):
                if is_unwanted(key, job):
                    job.is_cancelled = True
                    del self._jobs[key]

    def drop(self, key: Key) -> None:
        self.forget(lambda other, _: other == key)


def as_lab_error(error: Exception) -> LabError:
    if isinstance(error, LabError):
        return error
    logging.getLogger(__name__).error("Unexpected error in the form", exc_info=error)
    return WorkError(f"Something unexpected went wrong: {type(error).__name__}: {error}. The app’s log has more.")
