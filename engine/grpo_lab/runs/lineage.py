"""The rows that a run's weights have met, in it or in the runs that it continues. They are never held out for it.

A record is the sorted hashes of the rows' identities. A run gets its ancestors' when it is made, so it outlasts them.
"""

import hashlib
from collections.abc import Iterable, Set
from contextlib import closing, suppress
from pathlib import Path

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import DiskFull
from grpo_lab.core.files import atomically
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.registered import LoadContext, RegisteredEnvironment
from grpo_lab.envs.registry import ENVIRONMENTS, make_environment
from grpo_lab.process.sandbox import Sandbox
from grpo_lab.runs.run import Run

INHERITED = "inherited-rows.bin"  # its ancestors'
TRAINED = "trained-rows.bin"  # those and its own, written when first needed
HASH_BYTES = 8
READING_SECONDS = 1800


def row_hashes(env: RegisteredEnvironment, problem: Problem) -> set[bytes]:
    texts = (identity.encode(errors="replace") for identity in env.identities(problem))
    return {hashlib.blake2b(text, digest_size=HASH_BYTES).digest() for text in texts}


def run_holding(source: str | None) -> Run | None:
    """The run, of any store, that a file or folder is in."""
    if source and Path(source).is_absolute():
        for folder in Path(source).resolve().parents:
            if (folder / "run.json").is_file() and (folder / "config.toml").is_file():
                return Run(folder)
    return None


def record_ancestors(config: RunConfig, folder: Path) -> None:
    """For a run that is being made in `folder`."""
    rows: set[bytes] = set()
    for parent in _parents(config):
        if _needs_reading(parent):
            # All its rows are loaded for this, which the server should not hold.
            with closing(Sandbox(f"the rows that run {parent.id} trained on", _Reader)) as reader:
                what = f"Reading the rows that run {parent.id} trained on"
                rows |= reader.call("rows", parent.folder, seconds=READING_SECONDS, what=what)
        else:
            rows |= trained_rows(parent)
    if rows:
        _write(folder / INHERITED, rows)


def inherited_rows(run: Run) -> set[bytes]:
    if (run.folder / INHERITED).exists():
        return _read(run.folder / INHERITED)
    rows: set[bytes] = set()
    for parent in _parents(run.config):  # a run of format 1 has no record
        rows |= trained_rows(parent)
    return rows


def recorded_for(config: RunConfig) -> set[bytes]:
    """What a stored run inherited, found from its config: its data is in its folder, unless that is on the Hub."""
    if config.env.earlier_format:  # it goes on with the problems that it began with
        return set()
    own = run_holding(getattr(config.env, "path", None))
    files = [own.folder / INHERITED] if own else [parent.folder / TRAINED for parent in _parents(config)]
    return set().union(*(_read(file) for file in files if file.exists()))


def trained_rows(run: Run) -> set[bytes]:
    """With those that were too long to train on, as telling them apart would need the run's tokenizer."""
    if (run.folder / TRAINED).exists():
        return _read(run.folder / TRAINED)
    rows = inherited_rows(run)
    for config in _at_each_level(run.config) if _has_rows(run.config) else ():
        with closing(make_environment(config.env)) as env:
            env.load(LoadContext())
            for index in range(env.train_size):
                rows |= row_hashes(env, env.problem("train", index))
    if rows:
        with suppress(OSError, DiskFull):  # it only saves time, and the run may be in a store that is not ours
            _write(run.folder / TRAINED, rows)
    return rows


class _Reader:
    def rows(self, folder: Path) -> set[bytes]:
        return trained_rows(Run(folder))


def _needs_reading(run: Run) -> bool:
    if (run.folder / TRAINED).exists():
        return False
    has_record = (run.folder / INHERITED).exists()
    return _has_rows(run.config) or (not has_record and any(map(_needs_reading, _parents(run.config))))


def _parents(config: RunConfig) -> list[Run]:
    return [run for run in map(run_holding, (config.adapter, config.model)) if run]


def _has_rows(config: RunConfig) -> bool:
    has_identities = ENVIRONMENTS[config.env.name].identities is not RegisteredEnvironment.identities
    return has_identities and bool(getattr(config.env, "path", None))


def _at_each_level(config: RunConfig) -> Iterable[RunConfig]:
    """A curriculum trains on rows that the run's own difficulty leaves out."""
    levels = {*config.curriculum.levels, config.curriculum.difficulty, *(stage.difficulty for stage in config.stages)}
    return [config, *(config.at_difficulty(level) for level in levels if level)]


def _read(file: Path) -> set[bytes]:
    data = file.read_bytes()
    return {data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)}


def _write(file: Path, rows: Set[bytes]) -> None:
    with atomically(file) as partial:
        partial.write_bytes(b"".join(sorted(rows)))
