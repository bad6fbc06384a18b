"""The worker process: `python -m grpo_lab.training.worker RUN_FOLDER` takes one queued run to its end."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from grpo_lab.core.errors import DiskFull, Stopped
from grpo_lab.core.failures import Failure, explain
from grpo_lab.core.importing import importing
from grpo_lab.process.children import exit_now, watch_parent
from grpo_lab.process.log_relay import start_log_relay
from grpo_lab.process.sandbox import abandon_slow_calls
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Progress, State
from grpo_lab.training.sources import fix_sources

PHASES_THAT_SAVE = ("warm_start", "grpo")
CLOSED = Failure(cause="GRPO Lab was closed during the run.", remedy="Resume: no training step was lost.")
APP_KILLED = CLOSED.model_copy(update={"cause": "GRPO Lab was killed during the run."})


def _train(reporter: Reporter) -> None:
    with importing("torch"):
        from grpo_lab.training.pipeline import train_run  # takes seconds, so the run is claimed first

    train_run(reporter)


def work(reporter: Reporter, job: Callable[[Reporter], None] = _train) -> None:
    run = reporter.run
    with run.worker_lock():
        if not _claim(reporter):
            return
        try:
            run.clear_leftovers()
            reporter.report("downloading")
            fix_sources(reporter)
            reporter.report("loading")
            job(reporter)
        except Stopped:
            _end_stopped(reporter)
        except Exception as error:
            traceback.print_exc()
            run.clear_leftovers()  # half a checkpoint may be what fills the disk
            _end(run, "failed", explain(error))
        else:
            _end(run, "finished")
        reporter.has_claimed = False


def _claim(reporter: Reporter) -> bool:
    """If its engine has already gone, the run stays queued for the next."""
    try:
        with reporter.run.editing_status() as status:
            if status.state != "queued" or reporter.engine_left.is_set():
                return False
            status.state = "running"
            status.attempt += 1
            status.progress = Progress()
    except DiskFull:
        reporter.run.fail_for_a_full_disk()
        return False
    reporter.has_claimed = True
    return True


def _end(run: Run, state: State, failure: Failure | None = None) -> None:
    try:
        with run.editing_status() as status:
            if status.state == "running":
                status.state, status.failure = state, failure
    except DiskFull:
        run.fail_for_a_full_disk()


def _end_stopped(reporter: Reporter) -> None:
    if reporter.run.stop_requested:
        _end(reporter.run, "stopped")
    elif reporter.engine_was_killed:
        _end(reporter.run, "interrupted", APP_KILLED)
    else:
        _end(reporter.run, "stopped", CLOSED)


def _on_engine_end(reporter: Reporter, was_asked_to_stop: bool) -> None:
    reporter.engine_was_killed = not was_asked_to_stop
    reporter.engine_left.set()


def _stop_when_nothing_needs_saving(reporter: Reporter, relay: int) -> None:
    """A download or an evaluation can be long, and is safe to drop at any moment."""
    while not reporter.should_stop:
        time.sleep(0.2)
    abandon_slow_calls.set()
    while reporter.phase in PHASES_THAT_SAVE:
        time.sleep(0.2)
    if reporter.has_claimed:  # else it is another worker's, whose lock this one is waiting for
        _end_stopped(reporter)
    exit_now(spare=relay)


def main(folder: Path, job: Callable[[Reporter], None] = _train) -> None:
    relay = start_log_relay()
    reporter = Reporter(Run(folder))
    faulthandler.enable()  # so that the log says where a crash in native code happened
    watch_parent(on_end=partial(_on_engine_end, reporter))
    threading.Thread(target=_stop_when_nothing_needs_saving, args=[reporter, relay.pid], daemon=True).start()
    work(reporter, job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
