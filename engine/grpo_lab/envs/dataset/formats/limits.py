"""How much a file may hold. A small file can unpack to any size, so the limits also apply to what comes out."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.values import Row

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_COLUMNS = 2_000
MAX_VALUES = 100_000_000  # cells, and the items inside them
MAX_DEPTH = 64


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(f"is over the limit of {MAX_BYTES / 2**30:g} GB once unpacked. Use a sample of it.")


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"is over the limit of {MAX_ROWS:,} rows. Use a sample of it.")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"is over the limit of {MAX_COLUMNS:,} columns. Leave out those that you do not need.")


def check_values(count: int) -> None:
    if count > MAX_VALUES:
        raise InputError(f"is over the limit of {MAX_VALUES:,} values. Use a sample of it, or fewer columns.")


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: lists and objects are nested deeper than the limit of {MAX_DEPTH} levels")


def within_limits(rows: Iterator[Row], any_size: bool = False) -> Iterator[Row]:
    total_bytes = 0
    total_values = 0
    for number, row in enumerate(rows, start=1):
        check_rows(number)
        size, values = _measure(row, number)
        total_bytes += size
        total_values += values
        if not any_size:
            check_bytes(total_bytes)
            check_values(total_values)
        yield row


def _measure(row: Row, number: int) -> tuple[int, int]:
    """The bytes of a row's text and binary data, and how many values it holds."""
    size = 0
    values = 0
    level = list(row.values())
    for _ in range(MAX_DEPTH + 1):
        values += len(level)
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value) if value.isascii() else _utf8_length(value, number)
            elif isinstance(value, bytes):
                size += len(value)
            elif isinstance(value, dict):
                below.extend(value.values())
            elif isinstance(value, list):
                below.extend(value)
        if not below:
            return size, values
        level = below
    raise too_deep(f"row {number}")


def _utf8_length(text: str, number: int) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        # JSON can spell half of an emoji, which no tokenizer takes.
        raise InputError(f"row {number}: {text[error.start]!a} is half of a character. Remove it.") from None


def open_text(path: Path) -> TextIO:
    """With its line ends as they are."""
    if path.suffix.lower() == ".gz":
        return io.TextIOWrapper(_LimitedGzip(path), encoding="utf-8-sig", newline="")
    return path.open(encoding="utf-8-sig", newline="")


class _LimitedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        room = MAX_BYTES + 1 - self.tell()
        data = super().read(room if size is None or size < 0 else min(size, room))
        check_bytes(self.tell())
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)
