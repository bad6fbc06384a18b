"""A metrics log as columns, reading only what is new at each look."""

import threading
from array import array
from functools import lru_cache
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine.runs.files import read_records
from engine.runs.run import Run


def read_columns(log: Path) -> pd.DataFrame:
    return _tail(log).read()


def newest_rollouts(run: Run) -> dict[str, Any] | None:
    """The last logged step's groups, found by the offset that its metrics hold."""
    metrics = read_columns(run.metrics_log())
    if not len(metrics):
        return None
    records = read_records(run.rollouts_log, int(metrics["rollouts_offset"].iloc[-1]))
    return next((record for record, _ in records), None)


class _Tail:
    def __init__(self, log: Path) -> None:
        self.log = log
        self.lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self.columns: dict[str, array[float]] = {}
        self.rows = self.offset = 0
        self.ending = b""

    def read(self) -> pd.DataFrame:
        with self.lock:
            if self._bytes_before_offset() != self.ending:
                self._forget()  # a resume rewound the log
            for record, offset in read_records(self.log, self.offset):
                for name in record.keys() - self.columns.keys():
                    self.columns[name] = array("d", [nan] * self.rows)
                for name, column in self.columns.items():
                    column.append(nan if record.get(name) is None else record[name])
                self.rows, self.offset = self.rows + 1, offset
            self.ending = self._bytes_before_offset()
            return pd.DataFrame({name: np.array(column) for name, column in self.columns.items()}, copy=False)

    def _bytes_before_offset(self) -> bytes:
        """A line ends in its step's time, which no second attempt repeats."""
        if not self.offset:
            return b""
        with self.log.open("rb") as file:
            start = file.seek(max(0, self.offset - 64))
            return file.read(self.offset - start)


_tail = lru_cache(maxsize=16)(_Tail)
