"""A log of numbers as columns. Each look reads only what is new, and any mean costs the same at any length."""

import threading
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic_core import from_json

from grpo_lab.core.files import read_records

LINES_AT_ONCE = 4096
Floats = NDArray[np.float64]


class Columns(NamedTuple):
    """A column is [3, rows + 1]: its values, and the sum and the count of the numbers before each row."""

    rows: int
    columns: Mapping[str, Floats]

    def has(self, name: str) -> bool:
        return name in self.columns

    def values(self, name: str) -> Floats:
        """NaN where a line has none."""
        return self.columns[name][0, : self.rows] if self.has(name) else np.full(self.rows, np.nan)

    def means(self, name: str, starts: ArrayLike, ends: ArrayLike) -> Floats:
        """Over rows from each start to before each end; NaN where they hold no number."""
        _, sums, counts = self.columns.get(name, np.zeros((3, 1)))
        starts, ends = (np.clip(edges, 0, min(self.rows, len(sums) - 1)) for edges in (starts, ends))
        with np.errstate(invalid="ignore", divide="ignore"):
            return (sums[ends] - sums[starts]) / (counts[ends] - counts[starts])

    def mean(self, name: str, last: int | None = None) -> float:
        """Of the last rows, or of all."""
        return float(self.means(name, self.rows - (last or self.rows), self.rows))


def read_columns(log: Path) -> Columns:
    return _tail(log).read()


class _Tail:
    def __init__(self, log: Path) -> None:
        self.log = log
        self.lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self.columns: dict[str, Floats] = {}
        self.rows = self.offset = 0
        self.ending = b""

    def read(self) -> Columns:
        with self.lock:
            if self._bytes_before_offset() != self.ending:
                self._forget()  # a resume rewound the log
            lines = read_records(self.log, self.offset, from_json)  # thrice as fast as json, and stricter about text
            while batch := list(islice(lines, LINES_AT_ONCE)):
                records = [record for record, _ in batch]
                names = list(set(self.columns).union(*records))
                rows = [[None if type(each) is list else each for each in map(record.get, names)] for record in records]
                for name, values in zip(names, np.array(rows, dtype=float).T, strict=True):
                    self._extend(name, values)
                self.rows, self.offset = self.rows + len(batch), batch[-1][1]
            self.ending = self._bytes_before_offset()
            return Columns(self.rows, dict(self.columns))  # rows so far never change, so nothing is copied

    def _extend(self, name: str, values: Floats) -> None:
        start, end = self.rows, self.rows + len(values)
        column = self.columns.get(name, np.zeros((3, 0)))
        if column.shape[1] <= end:
            spare = np.zeros((3, 2 * end - column.shape[1]))
            spare[0] = np.nan
            column = self.columns[name] = np.hstack([column, spare])
        column[0, start:end] = values
        added = np.cumsum([np.nan_to_num(values), ~np.isnan(values)], axis=1)
        column[1:, start + 1 : end + 1] = column[1:, start, None] + added

    def _bytes_before_offset(self) -> bytes:
        """A line ends in its step's time, which no second attempt repeats."""
        if not self.offset or not self.log.exists():
            return b""
        with self.log.open("rb") as file:
            start = file.seek(max(0, self.offset - 64))
            return file.read(self.offset - start)


_tail = lru_cache(maxsize=64)(_Tail)
