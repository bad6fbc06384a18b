"""Running a preflight in a process and a folder of its own, so that memory is measured alone and nothing stays."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from engine.config import RunConfig
from engine.diagnosis.finding import Finding
from engine.diagnosis.preflight import Preflight, judge, out_of_memory, rehearsal_config
from engine.errors import InputError, WorkError
from engine.failures import BAD_INPUT_REMEDY, OUT_OF_MEMORY, SEE_THE_LOG
from engine.hardware import find_gpu
from engine.processes import kill_descendants, start_module
from engine.runs.run import Run
from engine.runs.status import Progress
from engine.runs.store import RunStore
from engine.settling import settle

POLL_SECONDS = 0.05


class DoesNotFit(WorkError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


def check(store: RunStore, config: RunConfig) -> Iterator[Progress | Preflight]:
    """Progress as it changes, then the report."""
    config, is_busy = settle(store.with_runs_adapter(config)), bool(store.queue())
    if is_busy and config.device != "cpu" and find_gpu():
        raise InputError("A run has first call on the GPU's memory. Check this one when the queue is empty.")
    try:
        lock = FileLock(store.home / "check.lock", thread_local=False).acquire(timeout=0)
    except Timeout:
        raise InputError("Another check is running. Try again when it has ended.") from None
    with lock, tempfile.TemporaryDirectory(prefix="grpo-lab-check-") as scratch:
        run, peak = RunStore(Path(scratch)).create(rehearsal_config(config)), 0
        shown = None
        for progress, resident in _rehearse(run):
            peak = max(peak, resident)
            if progress != shown:
                yield (shown := progress)
        _raise_if_failed(run, config)
        report = judge(config, run, peak)
    report.notes += ["A run is in progress, so these times are longer than they would be alone."] * is_busy
    yield report


def _rehearse(run: Run) -> Iterator[tuple[Progress, int]]:
    """With the worker's resident bytes."""
    with run.worker_log.open("wb") as log:
        worker = start_module("engine.diagnosis.rehearsal", str(run.folder), stdout=log, stderr=subprocess.STDOUT)
    with worker:
        try:
            while worker.poll() is None:
                with suppress(psutil.Error):
                    yield run.status().progress, psutil.Process(worker.pid).memory_info().rss
                time.sleep(POLL_SECONDS)
        finally:
            if worker.poll() is None:  # the person left, and there is nothing to save
                kill_descendants(worker.pid)
                worker.kill()


def _raise_if_failed(run: Run, config: RunConfig) -> None:
    status = run.status()
    if status.state == "finished":
        return
    if status.state == "interrupted" or status.failure == OUT_OF_MEMORY:
        raise DoesNotFit(out_of_memory(config, "The trial step ran out of it, or was killed."))
    if status.failure is None:
        raise WorkError(f"The check could not start:\n{run.log_ending()}")
    if status.failure.remedy == BAD_INPUT_REMEDY:
        raise InputError(status.failure.cause)
    raise WorkError(
        f"{status.failure}\n{run.log_ending()}" if status.failure.remedy == SEE_THE_LOG else str(status.failure)
    )
