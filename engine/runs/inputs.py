"""A run's own copy of its data and code, so that changing the originals cannot change a resume."""

import hashlib
import shutil
from functools import lru_cache
from pathlib import Path

from engine.config import RunConfig
from engine.config_files import INPUT_KEYS, with_paths
from engine.envs.registry import ENVIRONMENTS
from engine.errors import InputError
from engine.redaction import holds_token
from engine.user_code import with_local_imports

MAX_FOLDER_BYTES = 2**30
SKIPPED = shutil.ignore_patterns(".*", "__pycache__", "venv", "node_modules", "*.egg-info")


def copy_inputs(config: RunConfig, run_folder: Path) -> RunConfig:
    """Returns the config with paths relative to the run's folder."""
    homes: dict[Path, Path] = {}  # each source folder keeps its layout, so that imports work
    side_files = ENVIRONMENTS[config.env.name].side_files(config.env)
    if sum(file.stat().st_size for file in side_files) > MAX_FOLDER_BYTES:
        raise InputError("The data's images are over the limit of 1 GB. Make them smaller, or use fewer.")

    def copy(source: str) -> str:
        original = Path(source)
        if not original.is_absolute():
            return source  # a Hub id
        home = homes.setdefault(original.parent, run_folder / "inputs" / str(len(homes) + 1))
        beside = [file for file in side_files if file.is_relative_to(original.parent) and original.suffix != ".py"]
        for file in [*_needed_files(original, run_folder), *beside]:
            if file.suffix == ".py" and holds_token(file.read_text(encoding="utf-8", errors="replace")):
                raise InputError(f"{file} holds a token, and a run keeps and shares its code. Read it from os.environ.")
            target = home / file.relative_to(original.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return (home / original.name).relative_to(run_folder).as_posix()

    return with_paths(config, copy, INPUT_KEYS)


def name_by_content(source: str) -> str:
    """A local file or folder as its name and a hash of what it holds. Anything else stays as it is."""
    path = Path(source)
    if not (path.is_absolute() and path.exists()):
        return source
    digests = b"".join(_digest(file, file.stat().st_mtime_ns) for file in sorted(_needed_files(path, path)))
    return f"{hashlib.sha256(digests).hexdigest()[:8]}/{path.name}"


@lru_cache(maxsize=1024)
def _digest(file: Path, _modified: int) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def _needed_files(source: Path, run_folder: Path) -> list[Path]:
    if not source.is_dir():
        return with_local_imports(source) if source.suffix == ".py" else [source]
    files, size, folders = [], 0, [source]
    for folder in folders:
        names = {entry.name for entry in folder.iterdir()}
        for entry in (folder / name for name in names - SKIPPED(folder, list(names))):
            if entry.is_file():
                files.append(entry)
                size += entry.stat().st_size
            elif not entry.is_symlink() and entry != run_folder.parent:
                folders.append(entry)
        if size > MAX_FOLDER_BYTES:
            raise InputError(f"{source} is over the limit of 1 GB. Give a folder with the environment alone.")
    return files
