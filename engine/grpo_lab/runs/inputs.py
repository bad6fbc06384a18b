"""A run's own copy of its data and code, so that changing the originals cannot change a resume."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from grpo_lab.config.loading import INPUT_KEYS, REVISION_KEYS, with_paths
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError
from grpo_lab.core.fingerprints import data_digest, file_digest
from grpo_lab.core.redaction import holds_token
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.process.user_code.data_files import CopyQuota, copy_data, is_secret, matching_files
from grpo_lab.process.user_code.modules import with_local_imports
from grpo_lab.process.user_code.named_files import looks_like_a_path, named_paths
from grpo_lab.process.user_code.opened_files import ORIGINS_FILE, origins_of

MAX_FOLDER_BYTES = 2**30
SKIPPED = shutil.ignore_patterns(".*", "__pycache__", "venv", "node_modules", "*.egg-info")


def copy_inputs(config: RunConfig, run_folder: Path) -> RunConfig:
    """Returns the config with paths relative to the run's folder."""
    homes: dict[Path, Path] = {}  # each source folder keeps its layout, so that imports work
    with_data: set[Path] = set()  # a file comes once for each of its functions
    origins: dict[str, list[str]] = {}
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
        if original.suffix == ".py" and home / original.name not in with_data:
            with_data.add(home / original.name)
            for name, file in _data_files(original, _paths_in_options(config, source)).items():
                copy_data(file, Path(os.path.normpath(home / name)))
            origins[home.name] = [str(folder) for folder in _data_folders(original)]
        return (home / original.name).relative_to(run_folder).as_posix()

    stored = with_paths(config, copy, INPUT_KEYS)
    if origins:
        (run_folder / "inputs" / ORIGINS_FILE).write_text(json.dumps(origins, indent=2), encoding="utf-8")
    for key in ("model", "adapter"):
        source = getattr(stored, key)
        if source is None or Path(source).is_absolute():  # only what is on the Hub has a revision
            stored = stored.model_copy(update={REVISION_KEYS[key]: None})
    return stored


def name_by_content(source: str) -> str:
    """A local file or folder as its name and a hash of what it holds. Anything else stays as it is."""
    path = Path(source)
    if not (path.is_absolute() and path.exists()):
        return source
    digests = b"".join(bytes.fromhex(file_digest(file)) for file in sorted(_needed_files(path, path)))
    if path.suffix == ".py":
        digests += b"".join(bytes.fromhex(data_digest(file)) for file in _data_behind(path))
    return f"{hashlib.sha256(digests).hexdigest()[:8]}/{path.name}"


def _data_behind(code: Path) -> list[Path]:
    """The files that it names, beside it or by an absolute path."""
    files = [file for _, file in sorted(_data_files(code).items())]
    for module in sorted(with_local_imports(code)):
        for name in sorted(named_paths(module)):
            if Path(name).is_absolute() and os.path.isfile(name) and os.access(name, os.R_OK):  # noqa: PTH113
                files.append(Path(name))
    return files


def _data_files(code: Path, more_names: Iterable[str] = ()) -> dict[str, Path]:
    """The files that the code and its own modules name, by their path from its folder."""
    modules, quota = with_local_imports(code), CopyQuota()
    names = set(more_names)
    for module in modules:
        own = named_paths(module)
        names |= own
        names |= {str(module.parent.relative_to(code.parent) / name) for name in own}
    files: dict[str, Path] = {}
    for name in sorted(names):
        for relative, file in _first_matches(_data_folders(code), name):
            if relative not in files and file not in modules and not is_secret(file, relative):
                quota.take(file)
                files[relative] = file
    return files


def _first_matches(folders: list[Path], name: str) -> Iterator[tuple[str, Path]]:
    """In the first folder that has any. A pattern is only for the code's own folder."""
    for folder in folders[:1] if "*" in name else folders:
        found = False
        for file in matching_files(folder, name):
            found = True
            yield os.path.relpath(file, folder), file
        if found:
            return


def _data_folders(code: Path) -> list[Path]:
    """Where its relative names point. The code of a cloned run has its first home behind it."""
    return list(dict.fromkeys([code.parent, *(origins_of(code.parent) or [Path.cwd()])]))


def _paths_in_options(config: RunConfig, source: str) -> list[str]:
    """An environment may be told its data's name."""
    if source != getattr(config.env, "path", None):
        return []
    values = (getattr(config.env, "options", None) or {}).values()
    return [value for value in values if isinstance(value, str) and "\0" not in value and looks_like_a_path(value)]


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
