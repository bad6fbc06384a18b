"""The worker process: `python -m engine.training.worker RUN_FOLDER` takes one queued run to its end."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from engine.errors import Stopped
from engine.failures import explain
from engine.models.download import download_model
from engine.processes import kill_descendants, wait_for_parent_to_leave
from engine.runs.run import Run
from engine.runs.status import Failure, Progress, State
from engine.sandbox import abandon_slow_calls
from engine.training.reporter import Reporter

PHASES_THAT_SAVE = ("warm_start", "grpo")


def _train(reporter: Reporter) -> None:
    from engine.training.pipeline import train_run  # takes seconds, so the run is claimed first

    train_run(reporter)


def work(reporter: Reporter, job: Callable[[Reporter], None] = _train) -> None:
    run = reporter.run
    with run.worker_lock():
        with run.editing_status() as status:
            if status.state != "queued":
                return
            status.state, status.attempt, status.progress = "running", status.attempt + 1, Progress()
        try:
            reporter.report("downloading")
            download_model(run.config.model, partial(reporter.report, "downloading"))
            reporter.report("loading")
            job(reporter)
        except Stopped:
            _end_stopped(run)
        except Exception as error:
            traceback.print_exc()
            _end(run, "failed", explain(error))
        else:
            _end(run, "finished")


def _end(run: Run, state: State, failure: Failure | None = None) -> None:
    with run.editing_status() as status:
        if status.state == "running":
            status.state, status.failure = state, failure


def _end_stopped(run: Run) -> None:
    closed = Failure(cause="GRPO Lab was closed during the run.", remedy="Resume: no training step was lost.")
    _end(run, "stopped", None if run.stop_requested else closed)


def _watch_engine(reporter: Reporter) -> None:
    wait_for_parent_to_leave()
    reporter.engine_left.set()


def _stop_when_nothing_needs_saving(reporter: Reporter) -> None:
    """A download or an evaluation can be long, and is safe to drop at any moment."""
    while not reporter.should_stop:
        time.sleep(0.2)
    abandon_slow_calls.set()
    while reporter.phase in PHASES_THAT_SAVE:
        time.sleep(0.2)
    _end_stopped(reporter.run)
    kill_descendants(os.getpid())
    os._exit(0)


def main(folder: Path, job: Callable[[Reporter], None] = _train) -> None:
    reporter = Reporter(Run(folder))
    for watcher in (_watch_engine, _stop_when_nothing_needs_saving):
        threading.Thread(target=watcher, args=[reporter], daemon=True).start()
    work(reporter, job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
