"""Writes that a crash cannot leave half done, and JSON-lines logs."""

import errno
import json
import math
import mmap
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from grpo_lab.core.errors import DiskFull, is_disk_full
from grpo_lab.core.redaction import json_without_tokens

LEFTOVERS = f".*.{'[0-9a-f]' * 8}"  # the hidden siblings that a kill can leave


@contextmanager
def atomically(target: Path, durably: bool = False) -> Iterator[Path]:
    """Yields a path to build a file or a new folder at, which becomes `target` only when whole.

    `durably` waits for the disk, so that it also outlasts a power cut.
    """
    partial = _hidden_sibling(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if durably:
            rename_durably(partial, target, within=target.parent)
        else:
            partial.replace(target)
    except OSError as error:
        if is_disk_full(error):
            raise DiskFull(f"The disk that holds {target.parent} is full. Free some space and try again.") from error
        raise
    finally:
        discard(partial)


def rename_durably(source: Path, target: Path, within: Path) -> None:
    """The contents reach the disk first, and then the new name, with any new folders between it and `within`."""
    for path in (*source.rglob("*"), source):
        force_to_disk(path)
    source.replace(target)
    for folder in target.parents:
        if folder.is_relative_to(within):
            force_to_disk(folder)


def force_to_disk(path: Path) -> None:
    """A file's contents, or a folder's list of names."""
    is_windows = sys.platform == "win32"  # which cannot open a folder, and syncs only what is open for writing
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounted file systems cannot
            raise
    finally:
        os.close(descriptor)


def discard(path: Path) -> None:
    """A file or a folder, if it is there."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def write_text(target: Path, text: str) -> None:
    with atomically(target) as partial:
        partial.write_text(json_without_tokens(text) if target.suffix == ".json" else text, encoding="utf-8")


def remove_folder(folder: Path) -> None:
    """It loses its name first, so nobody meets it half deleted."""
    doomed = folder.rename(_hidden_sibling(folder))
    shutil.rmtree(doomed)


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")


def append_record(log: Path, record: Mapping[str, Any]) -> int:
    """Returns the byte offset of the new line."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    with log.open("ab") as file:
        offset = file.tell()
        file.write(json_without_tokens(json.dumps(finite)).encode() + b"\n")
    return offset


def read_records(
    log: Path, offset: int = 0, parse: Callable[[bytes], Any] = json.loads
) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line from `offset` on, with the offset after it."""
    if not log.exists():
        return
    with log.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return  # still being written, or cut by a crash
            offset += len(line)
            yield parse(line), offset


def rewind_log(log: Path, step: int) -> None:
    """Drop what came after `step`, which a resume is about to do again. Only that is read, however long the log."""
    with log.open("a+b") as file:
        if not file.tell():
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            end = lines.rfind(b"\n", 0) + 1
            while end:
                start = lines.rfind(b"\n", 0, end - 1) + 1
                if json.loads(lines[start:end])["step"] <= step:
                    break
                end = start
        file.truncate(end)
