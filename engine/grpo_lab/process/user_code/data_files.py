"""Which of the files beside a person's code a run may copy, and how much."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import atomically
from grpo_lab.core.redaction import holds_token

MAX_BYTES = 2**30
MAX_FILES = 10_000
SCANNED_BYTES = 2**18
SECRET_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)|.*\.(pem|key|p12|pfx|env)|.*credentials.*|client_secret.*|service.account.*\.json"
    r"|(secrets|(\w+_)?api_?keys?|(\w+_)?token)(\.(txt|json|toml|ya?ml|ini))?",
    re.IGNORECASE,
)
TOOL_FOLDERS = ("__pycache__", "node_modules", "venv")


def matching_files(folder: Path, name: str) -> Iterator[Path]:
    """The file, the files of the subfolder, or the pattern's matches. Never `folder` as a whole."""
    path = Path(os.path.normpath(folder / name))
    if Path(name).is_absolute() or folder.is_relative_to(path) or not path.is_relative_to(folder.parent):
        return
    # os.path's, as a name may be any text, and Path's raise for one that is too long
    if os.path.isfile(path):  # noqa: PTH113
        yield path
        if os.path.isfile(f"{path}-wal"):  # noqa: PTH113 (SQLite's newest rows may be there)
            yield Path(f"{path}-wal")
    elif os.path.isdir(path):  # noqa: PTH112
        yield from files_under(path)
    elif "*" in name:
        yield from _matches(folder, name)


def files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if _is_not_data(Path(parent)):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in files if not name.startswith(".") and Path(parent, name).is_file())


def is_secret(file: Path, name: str) -> bool:
    """`name` is its path from the code's folder."""
    is_hidden = any(part.startswith(".") and part != ".." for part in Path(name).parts)
    if is_hidden or SECRET_NAME.fullmatch(file.name):
        return True
    with file.open("rb") as content:
        opening = content.read(SCANNED_BYTES).decode(errors="replace")
    return holds_token(opening) or "PRIVATE KEY-----" in opening


class CopyQuota:
    """Counts files as they are found, so that a folder far over the limits is refused at once."""

    def __init__(self, held: Iterable[Path] = ()) -> None:
        sizes = [file.stat().st_size for file in held]
        self.files, self.size = len(sizes), sum(sizes)

    def take(self, file: Path) -> None:
        self.files += 1
        self.size += file.stat().st_size
        if self.files > MAX_FILES or self.size > MAX_BYTES:
            raise InputError(
                f"With {file}, the data beside your code is over the limit of 1 GB or {MAX_FILES:,} files that a run "
                "copies. Open it by an absolute path, and the run will keep its fingerprint instead."
            )


def copy_data(file: Path, target: Path) -> None:
    with atomically(target) as partial:
        shutil.copyfile(file, partial)
        partial.chmod(file.stat().st_mode | 0o600)  # a checker may be a program


def _matches(folder: Path, pattern: str) -> Iterator[Path]:
    """One with no ending, like `*`, would take the person's whole folder."""
    if (
        not re.fullmatch(r"[\w*/ .-]*[\w*]\.\w+", pattern)
        or ".." in pattern
        or re.search(r"[^/]\*\*|\*\*[^/]", pattern)
    ):
        return
    for file in folder.glob(pattern):
        between = [parent for parent in file.parents if parent.is_relative_to(folder) and parent != folder]
        if file.is_file() and not any(map(_is_not_data, between)):
            yield file


def _is_not_data(folder: Path) -> bool:
    is_a_run = (folder / "run.json").exists() and (folder / "status.json").exists()
    return is_a_run or folder.name in TOOL_FOLDERS or (folder / "pyvenv.cfg").exists()
