"""The app and its worker as real processes that get killed at a chosen moment.

They are forked from a server that has imported the libraries once, as a fresh worker spends seconds on that.
"""

import json
import multiprocessing
import os
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from grpo_lab.runs import engine_thread
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore
from grpo_lab.training import worker

PHASES = ["starting", "downloading", "loading", "warm_start", "grpo", "evaluating"]
ACTIVITIES = {
    "pruning": r"(remove|rmtree|rmdir) .*/checkpoints/|rename \S*/checkpoints/",
    "saving": r"/\.saving|/checkpoints/",
    "keeping the adapter": r"/\.(start|adapter)\.",
    "validation": r"validation\.jsonl",
}
FILE_CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree")


class Moment(NamedTuple):
    """A change to a file of the run. The first three fields put it in order, also across a resume."""

    phase: int
    done: int
    number: int
    activity: str


class Kill(NamedTuple):
    moment: Moment
    delay: float  # seconds after it
    victims: tuple[str, ...]  # of "app" and "worker"


def run_app(run, notes, kill=None):
    """Returns when the app has ended. `notes` gets the worker's moments, and what there was when the kill came."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["grpo_lab.training.pipeline", __name__])
    notes.mkdir()
    app = forks.Process(target=_app, args=[run.folder, notes, kill, dict(os.environ)])
    app.start()
    app.join(600)
    if app.is_alive():
        app.kill()
        raise TimeoutError(run.log_ending())


def read_moments(notes):
    return [Moment(*json.loads(line)) for line in (notes / "moments").read_text().splitlines()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _app(folder, notes, kill, environment):
    os.environ.update(environment)
    engine_thread.start_module = lambda *_, stdout, stderr: _ForkedWorker(folder, notes, kill, stdout)
    engine_thread.EngineThread(RunStore(folder.parent.parent), until=[Run(folder)]).run()


class _ForkedWorker:
    """As much of a Popen as the engine thread uses."""

    returncode = None

    def __init__(self, folder, notes, kill, log):
        lifeline, self.stdin = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(lifeline)
            return
        os.close(self.stdin)
        for source, stream in ((lifeline, 0), (log.fileno(), 1), (log.fileno(), 2)):
            os.dup2(source, stream)
        sys.stdin = os.fdopen(0)
        _Assassin(folder, notes, kill)
        try:
            worker.main(folder)
            os._exit(0)
        finally:
            os._exit(1)

    def poll(self, options=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, options))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def communicate(self, _):
        os.close(self.stdin)
        self.poll(0)


class _Assassin:
    """Follows the worker's changes to its run's files, through Python's audit hook."""

    def __init__(self, folder, notes, kill):
        self.run, self.notes, self.kill, self.app = Run(folder), notes, kill, psutil.Process(os.getppid())
        self.moment = Moment(0, 0, 0, PHASES[0])
        self.moments = (notes / "moments").open("a", buffering=1)
        report = Reporter.report

        def reporting(reporter, phase, done=0, total=0):
            self.moment = Moment(PHASES.index(phase), done, 0, phase)
            report(reporter, phase, done, total)

        Reporter.report = reporting
        sys.addaudithook(self._notice)

    def _notice(self, event, arguments):
        if event not in FILE_CHANGES or threading.current_thread() is not threading.main_thread():
            return
        path = str(arguments[0])
        inside_rmtree = event in ("os.remove", "os.rmdir") and not os.path.isabs(path)  # noqa: PTH117
        is_a_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_a_read or path.endswith(".lock") or not (inside_rmtree or path.startswith(str(self.run.folder) + "/")):
            return
        named = (name for name, pattern in ACTIVITIES.items() if re.search(pattern, f"{event} {path}"))
        activity = self.moment.activity if inside_rmtree else next(named, PHASES[self.moment.phase])
        self.moment = self.moment._replace(number=self.moment.number + 1, activity=activity)
        self.moments.write(json.dumps(self.moment) + "\n")
        if self.kill and self.moment[:3] >= self.kill.moment[:3]:
            kill, self.kill = self.kill, None
            if kill.delay:
                threading.Timer(kill.delay, self._strike, [kill]).start()
            else:
                self._strike(kill)

    def _strike(self, kill):
        family = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
        scene = {"activity": self.moment.activity, "family": family, "saved": self.run.saved_step()}
        Path(self.notes / "scene").write_text(json.dumps(scene))
        if "app" in kill.victims:
            with suppress(psutil.NoSuchProcess):
                self.app.kill()
            time.sleep(0 if "worker" in kill.victims else 0.05)
        if "worker" in kill.victims:
            psutil.Process().kill()
