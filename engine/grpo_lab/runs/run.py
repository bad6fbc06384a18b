"""One run's folder, which is the only truth about it."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from grpo_lab.config.loading import store_settings, stored_config
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import DiskFull, InputError
from grpo_lab.core.failures import DISK_FULL, KILLED
from grpo_lab.core.files import LEFTOVERS, discard, read_records, write_text
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.migrations import from_format_1
from grpo_lab.runs.status import ACTIVE, RESUMABLE, STATUS_LOST, Status

FORMAT_VERSION = 2
MAX_NAME_LENGTH = 100
TrainingPhase = Literal["warm_start", "grpo"]


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @cached_property
    def config(self) -> RunConfig:
        version = self.check_format()
        try:
            config = stored_config(self.folder / "config.toml")
        except (InputError, ValueError, FileNotFoundError) as error:
            raise InputError(f"{self.folder / 'config.toml'} is damaged. Mend it or delete the run.\n{error}") from None
        return from_format_1(config, self.folder) if version == 1 else config

    def fix_setting(self, key: str, value: str) -> None:
        """Write in what was left to the run's start, like a model's revision."""
        store_settings(self.folder / "config.toml", {key: value})
        vars(self).pop("config", None)

    @property
    def has_begun(self) -> bool:
        """Whether it has saved weights, which tie it to its base model."""
        return self.start_adapter.exists() or bool(self.checkpoints("warm_start"))

    @property
    def damage(self) -> str:
        """Why its config cannot be read, if it cannot."""
        try:
            _ = self.config
        except InputError as error:
            return str(error)
        return ""

    def summary(self) -> dict[str, Any]:
        model, env = (None, None) if self.damage else (self.config.model, self.config.env.name)
        return {"id": self.id, "model": model, "env": env, **self.status().model_dump()}

    def check_format(self) -> int:
        """Returns its version."""
        try:
            version = int(json.loads((self.folder / "run.json").read_bytes())["format_version"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(f"Run {self.id} cannot be opened, as its run.json is missing or damaged.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"Run {self.id} has format {version}, from a newer GRPO Lab. Upgrade to open it.")
        return version

    @property
    def start_adapter(self) -> Path:
        """Where GRPO begins, after any warm start. It is the KL reference."""
        return self.folder / "start"

    @property
    def final_adapter(self) -> Path:
        return self.folder / ("model" if self.config.lora.all_weights else "adapter")

    @property
    def worker_log(self) -> Path:
        return self.folder / "worker.log"

    def log_ending(self, size: int = 4000) -> str:
        if not self.worker_log.exists():
            return ""
        with self.worker_log.open("rb") as log:
            log.seek(max(0, self.worker_log.stat().st_size - size))
            return log.read().decode(errors="replace")

    @property
    def rollouts_log(self) -> Path:
        return self.folder / "rollouts.jsonl"

    @property
    def validation_log(self) -> Path:
        return self.folder / "validation.jsonl"

    @property
    def warm_start_validation_log(self) -> Path:
        return self.folder / "warm_start_validation.jsonl"

    @property
    def best_samples_file(self) -> Path:
        return self.folder / "best_samples.json"

    @property
    def prompts_log(self) -> Path:
        return self.folder / "prompts.jsonl"

    @property
    def extensions_log(self) -> Path:
        return self.folder / "extensions.jsonl"

    @property
    def extended_at(self) -> int | None:
        """The step after which it was last given more."""
        return max((record["step"] for record, _ in read_records(self.extensions_log)), default=None)

    @property
    def curriculum_log(self) -> Path:
        return self.folder / "curriculum.jsonl"

    def metrics_log(self, stage: TrainingPhase = "grpo") -> Path:
        return self.folder / ("metrics.jsonl" if stage == "grpo" else f"{stage}.jsonl")

    def metrics(self, stage: TrainingPhase = "grpo") -> list[dict[str, Any]]:
        return [record for record, _ in read_records(self.metrics_log(stage))]

    def steps_done(self, stage: TrainingPhase = "grpo") -> int:
        return read_columns(self.metrics_log(stage)).rows

    def checkpoint_folder(self, stage: TrainingPhase) -> Path:
        return self.folder / "checkpoints" / stage

    def checkpoints(self, stage: TrainingPhase = "grpo") -> dict[int, Path]:
        """By step, oldest first."""
        folders = self.checkpoint_folder(stage).glob("[0-9]*")
        return dict(sorted((int(folder.name), folder) for folder in folders if folder.name.isdecimal()))

    def saved_step(self) -> int:
        """Of the latest GRPO checkpoint, or 0 before the first."""
        return max(self.checkpoints(), default=0)

    def weights_at(self, step: int) -> Path:
        """After that many GRPO steps."""
        return self.checkpoints()[step] if step else self.start_adapter

    def latest_checkpoint(self) -> tuple[int, Path]:
        checkpoints = self.checkpoints()
        if not checkpoints:
            raise InputError(f"Run {self.id} has no GRPO checkpoint yet.")
        return checkpoints.popitem()

    def best_step(self) -> int | None:
        """Of the checkpoint with the highest validation reward; the later one on a tie."""
        log, saved = read_columns(self.validation_log), self.checkpoints()
        scored = zip(log.values("reward").tolist(), map(int, log.values("step").tolist()), strict=True)
        return max((pair for pair in scored if pair[1] in saved), default=(None, None))[1]

    def recommended_step(self) -> int:
        """The best checkpoint's, or 0 if on validation it is no better than the start. Unvalidated, the latest's."""
        log, best = read_columns(self.validation_log), self.best_step()
        if best is None:
            return self.saved_step()
        rewards = dict(zip(map(int, log.values("step").tolist()), log.values("reward").tolist(), strict=True))
        return 0 if 0 in rewards and rewards[0] >= rewards[best] else best

    @property
    def start_is_trained(self) -> bool:
        """Whether the start has been made, and differs from the base model."""
        return self.start_adapter.exists() and bool(self.config.adapter or self.steps_done("warm_start"))

    def clear_leftovers(self) -> None:
        """Of checkpoints that were being written or deleted. Only the holder of the worker's lock may do this."""
        twins = [*self.folder.glob(LEFTOVERS), *self.folder.glob(f"checkpoints/*/{LEFTOVERS}")]
        used_up = [self.checkpoint_folder("warm_start")] if self.start_adapter.exists() else []
        for folder in filter(Path.is_dir, [self.folder / ".saving", *twins, *used_up]):
            discard(folder)

    def rename(self, name: str) -> None:
        """The id stays, as other things point at it. An empty name takes the name away."""
        name = " ".join(name.split())
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise InputError(f"A name can have at most {MAX_NAME_LENGTH} characters, all printable.")
        with self.editing_status() as status:
            status.name = name

    def label(self) -> str:
        name = self._stored_status().name
        return f"{name} · {self.id}" if name else self.id

    def worker_lock(self) -> BaseFileLock:
        """Held for a worker's whole life. The system frees it however the worker dies."""
        return FileLock(self.folder / "worker.lock")

    def status(self) -> Status:
        status = self._stored_status()
        has_died = status.state == "running" and not self._worker_is_alive()
        if has_died or (status.state in ACTIVE and self._full_disk_file.exists()):
            with suppress(DiskFull), self.editing_status() as status:  # read again: it may just have ended properly
                pass
        return status

    @contextmanager
    def editing_status(self) -> Iterator[Status]:
        with FileLock(self.folder / "status.lock"):
            status = self._stored_status()
            stored, hit_full_disk = status.model_dump_json(indent=2), self._full_disk_file.exists()
            if status.state in ACTIVE and hit_full_disk:
                status.state, status.failure = "failed", DISK_FULL
            elif status.state == "running" and not self._worker_is_alive():
                status.state, status.failure = "interrupted", KILLED
            yield status
            if (edited := status.model_dump_json(indent=2)) != stored:
                write_text(self.folder / "status.json", edited)
            if hit_full_disk:
                self._full_disk_file.unlink()

    def fail_for_a_full_disk(self) -> None:
        """When there is no room to say so in the status: an empty file needs none."""
        self._full_disk_file.touch()

    @property
    def stop_requested(self) -> bool:
        return self._stop_file.exists()

    def stop(self) -> None:
        """Take a queued run off the queue, or ask its worker to save a checkpoint and end."""
        with self.editing_status() as status:
            if status.state not in ACTIVE:
                raise InputError(f"Run {self.id} is not running: it is {status.state}.")
            self._stop_file.touch()
            if status.state == "queued":
                status.state = "stopped"

    def resume(self) -> None:
        with self.editing_status() as status:
            if status.state not in RESUMABLE:
                raise InputError(f"Run {self.id} cannot be resumed: it is {status.state}.")
            self.requeue(status)

    def requeue(self, status: Status) -> None:
        """Inside `editing_status`."""
        self._stop_file.unlink(missing_ok=True)
        status.state, status.queued_at, status.failure = "queued", time.time(), None

    @property
    def _stop_file(self) -> Path:
        return self.folder / "stop"

    @property
    def _full_disk_file(self) -> Path:
        return self.folder / "disk-full"

    def _stored_status(self) -> Status:
        try:
            return Status.model_validate_json((self.folder / "status.json").read_bytes())
        except ValidationError:  # as after a power cut
            self.check_format()
            return Status(state="interrupted", queued_at=0, failure=STATUS_LOST)

    def _worker_is_alive(self) -> bool:
        try:
            with self.worker_lock().acquire(timeout=0):
                return False
        except Timeout:
            return True
