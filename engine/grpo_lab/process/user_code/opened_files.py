"""Watching, in a sandbox, which files a run's own code opens. Reading the code cannot tell a name that it computes.

One beside the code that the run does not hold yet is copied in just before it opens. Any other is fingerprinted.
"""

import json
import os
import re
import site
import sys
import threading
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import atomically
from grpo_lab.process.user_code.data_files import CopyQuota, copy_data, files_under, is_secret
from grpo_lab.process.user_code.named_files import database_path
from grpo_lab.process.user_code.outside_files import OutsideFiles

ORIGINS_FILE = "origins.json"  # in `inputs`: for each folder of code there, the folders that its data comes from
EVENTS = frozenset(["open", "sqlite3.connect", "os.listdir", "os.scandir", "os.rename", "os.remove"])
SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/bin", "/lib", "/usr/bin", "/usr/lib", "/usr/share/zoneinfo")
LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(os.__file__).parent),
    str(Path(__file__).parents[2]),
)
NOT_DATA = (*SYSTEM_FOLDERS, *LIBRARY_FOLDERS, HF_HOME, HF_HUB_CACHE)
# Native code may open these without Python's knowing, so one that the code names is fingerprinted at once.
NATIVE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".parquet", ".arrow", ".feather", ".h5", ".safetensors")
WRITING_SQL = re.compile(r"\b(insert\s+(or\s+\w+\s+)?into|replace\s+into|update\s+\w+\s+set)\b", re.IGNORECASE)


def origins_of(home: Path) -> list[Path]:
    """Empty unless `home` is a run's copy of a folder of code."""
    file = home.parent / ORIGINS_FILE
    if home.parent.name != "inputs" or not file.is_file():
        return []
    return [Path(folder) for folder in json.loads(file.read_bytes()).get(home.name, [])]


def watch_opened_files(home: Path, named: Iterable[str], literals: Iterable[str]) -> None:
    """For the rest of this process. `named` and `literals` are the paths and all the strings in the code."""
    watcher = _Watcher(home, writes_sql=any(WRITING_SQL.search(text) for text in literals))
    for name in named:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
        if path.is_absolute() and path.suffix in NATIVE_SUFFIXES and not watcher.writes_sql:
            watcher.reading(path)
    sys.addaudithook(watcher.on_event)


class _Watcher:
    def __init__(self, home: Path, writes_sql: bool) -> None:
        self.home, self.inputs, self.origins = home, home.parent, origins_of(home)
        self.writes_sql = writes_sql
        self.outside = OutsideFiles(self.inputs.parent)
        self.began = time.time()
        self.busy = threading.local()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in EVENTS or getattr(self.busy, "now", False):
            return
        name = arguments[1] if event == "os.rename" else arguments[0]
        caller = sys._getframe().f_back
        caller_file = caller.f_code.co_filename if caller else ""
        if not isinstance(name, str | bytes | os.PathLike) or caller_file.startswith("<frozen importlib"):
            return
        self.busy.now = True  # our own opening of files raises the same events
        try:
            self._handle(event, os.fsdecode(name), arguments, Path(caller_file))
        finally:
            self.busy.now = False

    def _handle(self, event: str, name: str, arguments: tuple[Any, ...], caller: Path) -> None:
        if event == "sqlite3.connect":
            path = _absolute(database_path(name))
            # A library's own database is most likely its cache.
            may_write = "mode=ro" not in name and (self.writes_sql or not caller.is_relative_to(self.inputs))
            if path.is_relative_to(self.inputs) or not may_write:
                self.reading(path)
        elif event in ("os.listdir", "os.scandir"):
            self._fetch_folder(_absolute(name))
        elif event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.reading(_absolute(name))
        else:
            self.outside.note_written(_absolute(name))

    def reading(self, path: Path) -> None:
        if path.is_relative_to(self.inputs):
            self._fetch(path)
        elif self._is_outside_data(path):
            self.outside.note_read(path)

    def _is_outside_data(self, path: Path) -> bool:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113 (Path's raises for a long name)
            return False
        if path in self.outside.digests:
            return True
        if path.suffix in (".py", ".pyc") or any(path.is_relative_to(folder) for folder in NOT_DATA):
            return False
        if any(part.endswith((".egg-info", ".dist-info")) for part in path.parts):
            return False
        is_scratch = self.began < path.stat().st_mtime <= time.time()  # made while this code ran
        own_folder = next((folder for folder in self.origins if path.is_relative_to(folder)), path.anchor)
        return not (is_scratch or is_secret(path, str(path.relative_to(own_folder))))

    def _fetch(self, path: Path) -> None:
        if os.path.lexists(path):
            return
        name = os.path.relpath(path, self.home)
        for origin in self.origins:
            original = origin / name
            if not os.path.isfile(original):  # noqa: PTH113
                continue
            if is_secret(original, name):
                raise InputError(
                    f"{name} is hidden or may hold a secret, so the run does not copy it. Read a secret from "
                    "os.environ, or open the file by an absolute path."
                )
            self._copy(original, path)
            if os.path.isfile(f"{original}-wal"):  # noqa: PTH113
                self._copy(Path(f"{original}-wal"), Path(f"{path}-wal"))
            return

    def _fetch_folder(self, path: Path) -> None:
        """Only one that the run lacks: what it holds must not grow when the original does."""
        if not path.is_relative_to(self.inputs) or os.path.lexists(path):
            return
        name = os.path.relpath(path, self.home)
        for origin in self.origins:
            folder = _absolute(str(origin / name))
            if os.path.isdir(folder) and not origin.is_relative_to(folder):  # noqa: PTH112
                self._copy_folder(folder, path, name)
                return

    def _copy_folder(self, folder: Path, target: Path, name: str) -> None:
        files = []
        for file in files_under(folder):
            if not is_secret(file, f"{name}/{file.name}"):
                self.quota.take(file)
                files.append(file)
        with atomically(target) as partial:
            partial.mkdir()
            for file in files:
                copy_data(file, partial / file.relative_to(folder))

    def _copy(self, original: Path, target: Path) -> None:
        self.quota.take(original)
        copy_data(original, target)

    @cached_property
    def quota(self) -> CopyQuota:
        return CopyQuota(files_under(self.home))


def _absolute(name: str) -> Path:
    return Path(os.path.abspath(name))  # noqa: PTH100 (Path's keeps `..`, or follows links)
