"""Running a preflight in a process and a folder of its own, so that memory is measured alone and nothing stays."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.core.hardware import find_gpu
from grpo_lab.diagnosis.findings import Finding
from grpo_lab.diagnosis.preflight import Preflight, dry_run_config, judge, out_of_memory
from grpo_lab.process.children import kill_tree, start_module
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Progress
from grpo_lab.runs.store import RunStore

POLL_SECONDS = 0.05


class DoesNotFit(WorkError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


def check(store: RunStore, config: RunConfig) -> Iterator[Progress | Preflight]:
    """Progress as it changes, then the report."""
    config = validate_config(store.with_runs_adapter(config))
    is_busy = bool(store.queue())
    if is_busy and config.device != "cpu" and find_gpu():
        raise InputError("A run has first call on the GPU's memory. Check this one when the queue is empty.")
    try:
        lock = FileLock(store.home / "check.lock", thread_local=False).acquire(timeout=0)
    except Timeout:
        raise InputError("Another check is running. Try again when it has ended.") from None
    with lock, tempfile.TemporaryDirectory(prefix="grpo-lab-check-") as scratch:
        run = RunStore(Path(scratch)).create(dry_run_config(config))
        peak = 0
        shown = None
        for progress, resident in _dry_run(run):
            peak = max(peak, resident)
            if progress != shown:
                shown = progress
                yield progress
        _raise_if_failed(run, config)
        report = judge(config, run, peak)
    if is_busy:
        report.notes.append("A run is in progress, so these times are longer than they would be alone.")
    yield report


def _dry_run(run: Run) -> Iterator[tuple[Progress, int]]:
    """With the worker's resident bytes."""
    with run.worker_log.open("wb") as log:
        worker = start_module("grpo_lab.diagnosis.dry_run", str(run.folder), stdout=log, stderr=subprocess.STDOUT)
    with worker:
        try:
            while worker.poll() is None:
                with suppress(psutil.Error):
                    yield run.status().progress, psutil.Process(worker.pid).memory_info().rss
                time.sleep(POLL_SECONDS)
        finally:
            kill_tree(worker)  # if the person left, there is nothing to save


def _raise_if_failed(run: Run, config: RunConfig) -> None:
    status = run.status()
    if status.state == "finished":
        return
    failure = status.failure
    if failure is None:
        raise WorkError(f"The check could not start:\n{run.log_ending()}")
    if status.state == "interrupted" or failure.kind == "out_of_memory":
        raise DoesNotFit(out_of_memory(config, "The trial step ran out of it, or was killed."))
    if failure.kind == "bad_input":
        raise InputError(failure.cause)
    if failure.kind == "unexpected":
        raise WorkError(f"{failure}\n{run.log_ending()}")
    raise WorkError(str(failure))
