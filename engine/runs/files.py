"""Writes that a crash cannot leave half done, and JSON-lines logs."""

import json
import math
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yields a path to build a file or a new folder at, which becomes `target` only when whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden_twin(target)
    try:
        yield partial
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with atomically(target) as partial:
        partial.write_text(text, encoding="utf-8")


def remove_folder(folder: Path) -> None:
    """It loses its name first, so nobody meets it half deleted."""
    doomed = folder.rename(_hidden_twin(folder))
    shutil.rmtree(doomed)


def _hidden_twin(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")


def append_record(log: Path, record: Mapping[str, Any]) -> int:
    """Returns the byte offset of the new line."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    with log.open("ab") as file:
        offset = file.tell()
        file.write(json.dumps(finite).encode() + b"\n")
    return offset


def read_records(log: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line from `offset` on, with the offset after it."""
    if not log.exists():
        return
    with log.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return  # still being written, or cut by a crash
            offset += len(line)
            yield json.loads(line), offset


def rewind_log(log: Path, step: int) -> None:
    """Drop what came after `step`, which a resume is about to do again."""
    end = 0
    for record, offset in read_records(log):
        if record["step"] > step:
            break
        end = offset
    with log.open("ab") as file:
        file.truncate(end)
