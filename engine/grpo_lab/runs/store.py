"""All runs, in one folder that the command line and the web app share."""

import json
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from grpo_lab.config.loading import settings_of, to_toml
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import ConfigError, InputError, blaming
from grpo_lab.core.files import LEFTOVERS, atomically, discard, read_records, remove_folder, write_text
from grpo_lab.core.redaction import holds_token
from grpo_lab.runs.choices import choose, step_named
from grpo_lab.runs.inputs import copy_inputs
from grpo_lab.runs.lineage import record_ancestors
from grpo_lab.runs.run import FORMAT_VERSION, Run
from grpo_lab.runs.status import ACTIVE, Status
from grpo_lab.runs.sweeps import record_sweep

PUBLISHED_FILE = "published.txt"
_RUN_ID = re.compile(r"\w[\w-]{0,99}", re.ASCII)
STABLE_SECONDS = 3  # a file that is younger could be written again and keep its time
ABANDONED_SECONDS = 24 * 3600


class RunStore:
    def __init__(self, home: Path | None = None) -> None:
        home = home or Path(os.environ.get("GRPO_LAB_HOME") or user_data_path("grpo-lab", appauthor=False))
        self.home = home.expanduser().resolve()
        self.folder = self.home / "runs"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._opens: dict[str, bool] = {}  # whether this release could open each run, when it last looked
        self._ended: dict[str, float] = {}  # the time of each status that was last seen out of the queue

    def create(self, config: RunConfig) -> Run:
        """A new run, at the back of the queue."""
        return self._add(self._validated(config))

    def create_all(self, configs: Mapping[str, RunConfig]) -> list[Run]:
        """A run for each, with its key as its name. One bad config stops them all."""
        validated = {name: self._validated(config) for name, config in configs.items()}
        runs = [self._add(config, name) for name, config in validated.items()]
        record_sweep(runs)
        return runs

    def with_runs_adapter(self, config: RunConfig) -> RunConfig:
        """`adapter` may be RUN or RUN:CHECKPOINT. A later stage then goes on from that run's difficulty."""
        run_id, _, name = (config.adapter or "").partition(":")
        update: dict[str, Any] = {}
        is_later = bool(config.adapter) and config.curriculum.start_stage > 1
        if is_later:  # the warm start is stage zero
            update["warm_start"] = config.warm_start.model_copy(update={"steps": 0})
        if run := self.find(run_id):
            with blaming("adapter"):
                step = step_named(run, name)
            folder = choose(run, name).model if run.config.lora.all_weights else str(run.weights_at(step))
            update |= {"model": folder, "adapter": None} if run.config.lora.all_weights else {"adapter": folder}
            reached = [record["difficulty"] for record, _ in read_records(run.curriculum_log) if record["step"] <= step]
            if is_later and reached and not (config.curriculum.difficulty or config.stages_to_run[0].difficulty):
                update["curriculum"] = config.curriculum.model_copy(update={"difficulty": reached[-1]})
        return config.model_copy(update=update)

    def delete(self, run: Run) -> None:
        if (state := run.status().state) in ACTIVE:
            raise InputError(f"Run {run.id} is {state}. Stop it first.")
        for other in self.queue():
            if not other.start_adapter.exists() and Path(other.config.adapter or "").is_relative_to(run.folder):
                raise InputError(f"Run {other.id} is about to start from this run's adapter. Wait, or stop it first.")
        for other in self.runs() if _has_whole_models(run) else ():
            if Path(other.config.model).is_relative_to(run.folder):
                raise InputError(f"Run {other.id} has this run's weights as its base model. Delete it first.")
        remove_folder(run.folder)

    def clear_leftovers(self) -> None:
        """Of runs that were being made or deleted when the app was killed."""
        for leftover in self.folder.glob(LEFTOVERS):
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_ctime > ABANDONED_SECONDS:
                    discard(leftover)

    def _validated(self, config: RunConfig) -> RunConfig:
        for key, value in settings_of(config).items():
            if holds_token(str(value)):
                raise ConfigError({key: "holds a token, and settings are stored and shared. Take it out."})
        return validate_config(self.with_runs_adapter(config))

    def _add(self, config: RunConfig, name: str = "") -> Run:
        run = Run(self.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{config.env.name}-{secrets.token_hex(2)}")
        with atomically(run.folder) as folder:
            folder.mkdir()
            record_ancestors(config, folder)
            files = {
                "run.json": json.dumps({"format_version": FORMAT_VERSION}),
                "config.toml": to_toml(copy_inputs(config, folder)),
                "status.json": Status(name=name, queued_at=time.time()).model_dump_json(indent=2),
            }
            for file, text in files.items():
                (folder / file).write_text(text, encoding="utf-8")
        return run

    def get(self, run_id: str) -> Run:
        if not self._has_run(run_id):
            raise InputError(f"There is no run {run_id!r} in {self.folder}. `grpo-lab runs` lists them.")
        run = Run(self.folder / run_id)
        run.check_format()
        return run

    def find(self, run_id: str) -> Run | None:
        return self.get(run_id) if self._has_run(run_id) else None

    def runs(self) -> list[Run]:
        """Newest first. One that this release cannot open is left out, with a warning."""
        return [Run(self.folder / run_id) for run_id, _ in sorted(self._status_times(), reverse=True)]

    def queue(self) -> list[Run]:
        """The running run, if there is one, then those that wait, in their order."""
        statuses = dict(self._changed_or_active())
        running = [run for run, status in statuses.items() if status.state == "running"]
        waiting = [run for run, status in statuses.items() if status.state == "queued"]
        return running + sorted(waiting, key=lambda run: (statuses[run].queued_at, run.id))

    def _changed_or_active(self) -> Iterator[tuple[Run, Status]]:
        """The queue is polled for ever, so a run that has ended is read again only if its status file changes."""
        for run_id, written in self._status_times():
            if self._ended.get(run_id) != written:
                run, is_stable = Run(self.folder / run_id), time.time() - written > STABLE_SECONDS
                try:
                    status = run.status()
                except FileNotFoundError:  # just deleted
                    continue
                if is_stable and status.state not in ACTIVE:
                    self._ended[run_id] = written
                yield run, status

    def _status_times(self) -> Iterator[tuple[str, float]]:
        """Each run's id, and when its status was written. Paths are text here, as Path costs more than the look."""
        for run_id in filter(_RUN_ID.fullmatch, os.listdir(self.folder)):  # noqa: PTH208
            try:
                written = os.stat(f"{self.folder}/{run_id}/status.json").st_mtime  # noqa: PTH116
            except (FileNotFoundError, NotADirectoryError):
                continue
            if not self._opens.get(run_id):  # it may since have been repaired, or copied to its end
                self._opens[run_id] = self._can_open(run_id)
            if self._opens[run_id]:
                yield run_id, written

    def _can_open(self, run_id: str) -> bool:
        try:
            Run(self.folder / run_id).check_format()
        except InputError as error:
            if run_id not in self._opens:
                logging.getLogger(__name__).warning("%s", error)
            return False
        return True

    def _has_run(self, run_id: str) -> bool:
        return bool(_RUN_ID.fullmatch(run_id)) and (self.folder / run_id / "status.json").is_file()


def _has_whole_models(run: Run) -> bool:
    """Told from its files, so that a run with a damaged config can be deleted."""
    return any(file for pattern in ("*", "checkpoints/*/*") for file in run.folder.glob(f"{pattern}/config.json"))


def is_published(run: Run) -> bool:
    try:
        return (run.folder / PUBLISHED_FILE).read_text(encoding="utf-8").strip() == "yes"
    except FileNotFoundError:
        return False


def set_published(run: Run, published: bool) -> None:
    """Rewritten and never deleted, so that a backup cannot bring an old yes back."""
    write_text(run.folder / PUBLISHED_FILE, "yes\n" if published else "no\n")


class PublishedRuns(RunStore):
    """The store as a Space's visitors see it: runs that are not published do not exist."""

    def runs(self) -> list[Run]:
        return [run for run in super().runs() if is_published(run)]

    def get(self, run_id: str) -> Run:
        if (run := self.find(run_id)) is None:
            raise InputError("That run is not published.")
        return run

    def find(self, run_id: str) -> Run | None:
        with suppress(InputError):  # which would name the store's folder
            run = super().get(run_id)
            return run if is_published(run) else None
        return None
