"""A run's own copy of its data and code, so that changing the originals cannot change a resume."""

import shutil
from pathlib import Path

from engine.config import RunConfig
from engine.config_files import INPUT_KEYS, with_paths
from engine.errors import InputError
from engine.user_code import with_local_imports

MAX_FOLDER_BYTES = 2**30
SKIPPED = shutil.ignore_patterns(".*", "__pycache__", "venv", "node_modules", "*.egg-info")


def copy_inputs(config: RunConfig, run_folder: Path) -> RunConfig:
    """Returns the config with paths relative to the run's folder."""
    homes: dict[Path, Path] = {}  # each source folder keeps its layout, so that imports work

    def copy(source: str) -> str:
        original = Path(source)
        if not original.is_absolute():
            return source  # a Hub id
        home = homes.setdefault(original.parent, run_folder / "inputs" / str(len(homes) + 1))
        for file in _needed_files(original, run_folder):
            target = home / file.relative_to(original.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return (home / original.name).relative_to(run_folder).as_posix()

    return with_paths(config, copy, INPUT_KEYS)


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
