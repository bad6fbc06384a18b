"""Folders that are handed to a person or sent to the Hub."""

import shutil
from pathlib import Path

from grpo_lab.core.errors import InputError


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def empty_folder(path: Path) -> Path:
    try:
        folder = path.expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        is_empty = not any(folder.iterdir())
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} cannot be used as a folder: {getattr(error, 'strerror', error)}.") from None
    if not is_empty:
        raise InputError(f"{folder} is not empty. Choose a new folder, so that nothing is overwritten or mixed up.")
    return folder


def move_into(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        shutil.move(path, target)
