"""All runs, in one folder that the command line and the web app share."""

import json
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from engine.config import RunConfig
from engine.config_files import to_toml
from engine.errors import InputError, blaming
from engine.runs.choices import step_named
from engine.runs.files import atomically, read_records, remove_folder
from engine.runs.inputs import copy_inputs
from engine.runs.run import FORMAT_VERSION, Run
from engine.runs.status import ACTIVE, Status
from engine.settling import settle

_RUN_ID = re.compile(r"\w[\w-]{0,99}", re.ASCII)


class RunStore:
    def __init__(self, home: Path | None = None) -> None:
        home = home or Path(os.environ.get("GRPO_LAB_HOME") or user_data_path("grpo-lab", appauthor=False))
        self.home = home.expanduser().resolve()
        self.folder = self.home / "runs"
        self.folder.mkdir(parents=True, exist_ok=True)

    def create(self, config: RunConfig) -> Run:
        """A new run, at the back of the queue."""
        return self._add(settle(self.with_runs_adapter(config)))

    def create_all(self, configs: Mapping[str, RunConfig]) -> list[Run]:
        """A run for each, with its key as its name. One bad config stops them all."""
        settled = {name: settle(self.with_runs_adapter(config)) for name, config in configs.items()}
        return [self._add(config, name) for name, config in settled.items()]

    def with_runs_adapter(self, config: RunConfig) -> RunConfig:
        """`adapter` may be RUN or RUN:CHECKPOINT. A later stage then goes on from that run's difficulty."""
        run_id, _, name = (config.adapter or "").partition(":")
        update: dict[str, Any] = {}
        is_later = bool(config.adapter) and config.curriculum.start_stage > 1
        if is_later:  # the warm start is stage zero
            update["warm_start"] = config.warm_start.model_copy(update={"steps": 0})
        if run := self.find(run_id):
            with blaming("adapter"):
                step = step_named(run, name or "trained")
            folder = str(run.checkpoints()[step])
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
        for other in self.runs() if run.config.lora.all_weights else ():
            if Path(other.config.model).is_relative_to(run.folder):
                raise InputError(f"Run {other.id} has this run's weights as its base model. Delete it first.")
        remove_folder(run.folder)

    def _add(self, config: RunConfig, name: str = "") -> Run:
        run = Run(self.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{config.env.name}-{secrets.token_hex(2)}")
        with atomically(run.folder) as folder:
            folder.mkdir()
            files = {
                "run.json": json.dumps({"format_version": FORMAT_VERSION}),
                "config.toml": to_toml(copy_inputs(config, folder)),
                "status.json": Status(name=name, queued_at=time.time()).model_dump_json(indent=2),
            }
            for file, text in files.items():
                (folder / file).write_text(text, encoding="utf-8")
        return run

    def get(self, run_id: str) -> Run:
        if not self._holds(run_id):
            raise InputError(f"There is no run {run_id!r} in {self.folder}. `grpo-lab runs` lists them.")
        return Run(self.folder / run_id)

    def find(self, run_id: str) -> Run | None:
        return Run(self.folder / run_id) if self._holds(run_id) else None

    def runs(self) -> list[Run]:
        """Newest first."""
        return [Run(folder) for folder in sorted(self.folder.iterdir(), reverse=True) if self._holds(folder.name)]

    def queue(self) -> list[Run]:
        """The running run, if there is one, then those that wait, in their order."""
        statuses = {run: run.status() for run in self.runs()}
        running = [run for run, status in statuses.items() if status.state == "running"]
        waiting = [run for run, status in statuses.items() if status.state == "queued"]
        return running + sorted(waiting, key=lambda run: statuses[run].queued_at)

    def _holds(self, run_id: str) -> bool:
        return bool(_RUN_ID.fullmatch(run_id)) and (self.folder / run_id / "status.json").is_file()
