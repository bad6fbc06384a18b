"""The worker's side of a run's status: progress out, the wish to stop in."""

import sys
import threading
import time
from collections import deque

import psutil

from grpo_lab.core.redaction import redact
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Phase, Progress

RATE_WINDOW = 20


class Reporter:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.phase: Phase = "starting"
        self.engine_left = threading.Event()
        self.engine_was_killed = self.has_claimed = False
        self._marks: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW)
        self._counted_from = time.monotonic() - run.status().seconds_spent

    @property
    def seconds_spent(self) -> float:
        """On this run, by this worker and any before it. Downloading does not count."""
        return time.monotonic() - self._counted_from

    @property
    def should_stop(self) -> bool:
        return self.engine_left.is_set() or self.run.stop_requested

    def report(self, phase: Phase, done: int = 0, total: int = 0) -> None:
        now = time.monotonic()
        if self.phase == "downloading":
            self._counted_from += now - self._marks[-1][0]
        if phase != self.phase:
            self.phase = phase
            self._marks.clear()
        self._marks.append((now, done))
        then, done_then = self._marks[0]
        each = (now - then) / (done - done_then) if done > done_then else None
        with self.run.editing_status() as status:
            status.seconds_spent = self.seconds_spent
            status.progress = Progress(
                phase=phase,
                done=done,
                total=total,
                seconds_each=each,
                seconds_left=None if each is None else each * (total - done),
                memory_bytes=psutil.Process().memory_info().rss,
                gpu_memory_bytes=_gpu_memory(),
            )

    def record_notes(self, notes: list[str]) -> None:
        with self.run.editing_status() as status:
            status.notes = list(dict.fromkeys([*status.notes, *map(redact, notes)]))

    def record_early_end(self, reason: str) -> None:
        self.record_notes([reason])
        with self.run.editing_status() as status:
            status.early_ends = list(dict.fromkeys([*status.early_ends, reason]))

    def record_setup(self, setup: dict[str, str]) -> None:
        with self.run.editing_status() as status:
            status.setup |= setup


def _gpu_memory() -> int | None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)  # reports start before torch is imported
    return cuda.max_memory_allocated() if cuda and cuda.is_initialized() else None
