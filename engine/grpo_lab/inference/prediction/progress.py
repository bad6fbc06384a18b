"""The completions so far, in a log that outlasts a stop or a kill.

Rows are answered a window at a time, and inside a window in any order. A line of the log is one batch.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from grpo_lab.core.files import discard, read_records

KEPT_SECONDS = 30 * 24 * 3600


class Completion(NamedTuple):
    text: str | None  # None if the row got none
    problem: str = ""


Completions = dict[int, Completion]  # by row, from 0


class ProgressLog:
    def __init__(self, file: Path) -> None:
        self.file = file

    @contextmanager
    def appending(self) -> Iterator[None]:
        """A second process with the same work waits, and then finds it done."""
        self.file.parent.mkdir(exist_ok=True)
        self._clear_abandoned()
        with FileLock(self.file.with_suffix(".lock")):
            whole_bytes = max((offset for _, offset in self._batches()), default=0)
            with self.file.open("ab") as log:
                log.truncate(whole_bytes)
            yield

    def add(self, window: int, completions: Completions) -> None:
        """`window` is its first row."""
        with self.file.open("a", encoding="utf-8") as log:
            log.write(json.dumps({"window": window, "rows": completions}) + "\n")

    def windows(self) -> Iterator[tuple[int, Completions]]:
        for window, batches in groupby(self._batches(), key=lambda pair: pair[0]["window"]):
            completions = {}
            for batch, _ in batches:
                for row, fields in batch["rows"].items():
                    completions[int(row)] = Completion(*fields)
            yield window, completions

    def in_order(self, size: int) -> Iterator[Completion | None]:
        """For each of the table's rows; None where it has not been reached."""
        pending: Completions = {}
        reached = 0
        for window, completions in self.windows():
            for row in range(reached, window):
                yield pending.pop(row, None)
            pending |= completions
            reached = window
        for row in range(reached, size):
            yield pending.pop(row, None)

    def delete(self) -> None:
        discard(self.file)

    def _batches(self) -> Iterator[tuple[dict, int]]:
        with suppress(ValueError):  # a power cut can leave a line of zeros, and what follows it is done again
            yield from read_records(self.file)

    def _clear_abandoned(self) -> None:
        for file in self.file.parent.iterdir():
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > KEPT_SECONDS:
                    file.unlink()
