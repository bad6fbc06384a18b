"""Running a preflight in a process and a folder of its own, so that memory is measured alone and nothing stays."""

import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from grpo_lab.config.loading import override
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import ConfigError, InputError, WorkError
from grpo_lab.core.hardware import find_gpu
from grpo_lab.diagnosis.findings import Finding
from grpo_lab.diagnosis.preflight import MEASURE_ONLY, Preflight, dry_run_config, judge, out_of_memory
from grpo_lab.diagnosis.trials import NOTHING_HELPED
from grpo_lab.process.children import kill_tree, start_module
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Progress
from grpo_lab.runs.store import RunStore

POLL_SECONDS = 0.05
LESS_MEMORY = 0.9  # times the peak; two measurements of the same step differ by less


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
    with lock:
        try:
            report = yield from _measure(config)
        except DoesNotFit as error:
            raise DoesNotFit((yield from _with_memory_remedy(config, error.finding, None))) from None
        for place, finding in enumerate(report.findings):
            if finding.key == "memory":
                report.findings[place] = yield from _with_memory_remedy(config, finding, report.peak_memory_bytes)
            elif finding.key == "gradient":
                report.findings[place] = yield from _with_precision_remedy(config, finding, report)
    if is_busy:
        report.notes.append("A run is in progress, so these times are longer than they would be alone.")
    yield report


def _measure(config: RunConfig, *flags: str) -> Generator[Progress, None, Preflight]:
    with tempfile.TemporaryDirectory(prefix="grpo-lab-check-") as scratch:
        run = RunStore(Path(scratch)).create(dry_run_config(config))
        peak = 0
        shown = None
        for resident, progress in _dry_run(run, flags):
            if progress.phase != "remedies":  # whose memory is not the run's
                peak = max(peak, resident)
            if progress != shown:
                shown = progress
                yield progress
        if shown and shown.phase == "remedies" and run.status().state == "interrupted":
            raise WorkError("The check was killed while it tried remedies, perhaps for lack of memory.")
        _raise_if_failed(run)
        return judge(config, run, peak)


def _measure_with(config: RunConfig, changes: dict[str, Any]) -> Generator[Progress, None, Preflight | None]:
    """In a fresh worker, as a process's peak memory and precision cannot be undone. None if it does not fit."""
    try:
        return (yield from _measure(override(config, changes), MEASURE_ONLY))
    except (DoesNotFit, ConfigError):  # a back end may not allow the change
        return None


def _with_memory_remedy(config: RunConfig, finding: Finding, peak: int | None) -> Generator[Progress, None, Finding]:
    """`peak` is None if the step did not fit at all."""
    changes: dict[str, Any] = {}
    for offer, more in _memory_remedies(config):
        changes |= more
        report = yield from _measure_with(config, changes)
        if report and (peak is None or report.peak_memory_bytes <= LESS_MEMORY * peak):
            before = f", down from {peak / 2**30:.1f}" if peak else ""
            remedy = f"{offer} The step then took {report.peak_memory_bytes / 2**30:.1f} GB{before}."
            return finding.model_copy(update={"remedy": remedy, "changes": changes})
    return finding.model_copy(update={"remedy": f"{NOTHING_HELPED} {finding.remedy}"}) if changes else finding


def _memory_remedies(config: RunConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each is tried on top of those before it."""
    if config.gradient_checkpointing != "on":
        yield "Turn gradient checkpointing on.", {"gradient_checkpointing": "on"}
    if config.train.max_steps != 0 and config.sampling.num_generations > 2:
        fewer = max(2, config.sampling.num_generations // 2)
        yield "Take fewer samples a prompt, with gradient checkpointing.", {"sampling.num_generations": fewer}


def _with_precision_remedy(
    config: RunConfig, finding: Finding, report: Preflight
) -> Generator[Progress, None, Finding]:
    if report.setup["precision"] == "float32":
        return finding
    changes = {"precision": "fp32"}
    again = yield from _measure_with(config, changes)
    if again is None or again.grad_norm is None:
        return finding.model_copy(update={"remedy": f"Full precision was tried, and did not help. {finding.remedy}"})
    remedy = f"Train in full precision, in which its norm was {again.grad_norm:.3g}."
    return finding.model_copy(update={"remedy": remedy, "changes": changes})


def _dry_run(run: Run, flags: Sequence[str]) -> Iterator[tuple[int, Progress]]:
    """The worker's resident bytes, and then its progress."""
    with run.worker_log.open("wb") as log:
        worker = start_module(
            "grpo_lab.diagnosis.dry_run", str(run.folder), *flags, stdout=log, stderr=subprocess.STDOUT
        )
    with worker:
        try:
            while worker.poll() is None:
                with suppress(psutil.Error):
                    yield psutil.Process(worker.pid).memory_info().rss, run.status().progress
                time.sleep(POLL_SECONDS)
        finally:
            kill_tree(worker)  # if the person left, there is nothing to save


def _raise_if_failed(run: Run) -> None:
    status = run.status()
    if status.state == "finished":
        return
    failure = status.failure
    if failure is None:
        raise WorkError(f"The check could not start:\n{run.log_ending()}")
    if status.state == "interrupted" or failure.kind == "out_of_memory":
        raise DoesNotFit(out_of_memory("The trial step ran out of it, or was killed."))
    if failure.kind == "bad_input":
        raise InputError(failure.cause)
    if failure.kind == "unexpected":
        raise WorkError(f"{failure}\n{run.log_ending()}")
    raise WorkError(str(failure))
