"""Where a run's processes find each other: a hidden folder of the run, which lasts as long as they do.

On each machine but the first, `python -m engine.backends.meeting RUN NUMBER` starts that machine's share of them.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from engine.errors import InputError
from engine.processes import kill_descendants, start_module
from engine.runs.files import write_text
from engine.runs.store import RunStore

MEETINGS = ".meeting.*"
LAYOUT, FAILURE = "layout.json", "failure.txt"
POLL_SECONDS = 0.2


class Layout(NamedTuple):
    local: int  # processes on each machine
    machines: int
    shards: bool
    device: str

    @property
    def size(self) -> int:
        return self.local * self.machines


def write_layout(meeting: Path, layout: Layout) -> None:
    write_text(meeting / LAYOUT, json.dumps(layout._asdict()))


def read_layout(meeting: Path) -> Layout:
    return Layout(**json.loads((meeting / LAYOUT).read_bytes()))


def mark_ended(meeting: Path) -> None:
    """The leader does this before it closes its connections. Deleting works on a full disk too."""
    (meeting / LAYOUT).unlink(missing_ok=True)


def has_ended(meeting: Path) -> bool:
    return not (meeting / LAYOUT).exists()


@contextmanager
def start_followers(meeting: Path, ranks: Iterable[int]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """They hold nothing that needs saving, so they are simply killed. Each also ends itself if this process does."""
    with ExitStack() as cleanup:
        followers = []
        for rank in ranks:
            followers.append(cleanup.enter_context(start_module("engine.backends.follower", str(meeting), str(rank))))
            cleanup.callback(followers[-1].kill)
            cleanup.callback(kill_descendants, followers[-1].pid)
        yield followers


def join(run_id: str, machine: int) -> int:
    """Waits for the run to start, and serves it until it ends or stops. Returns an exit code."""
    run = RunStore().get(run_id)
    if not 2 <= machine <= run.config.backend.machines:
        raise InputError(f"Run {run.id} has no machine {machine}: backend.machines is {run.config.backend.machines}.")
    while not (found := list(run.folder.glob(f"{MEETINGS}/{LAYOUT}"))):
        time.sleep(POLL_SECONDS)
    meeting = found[0].parent
    local = read_layout(meeting).local
    with start_followers(meeting, range((machine - 1) * local, machine * local)) as followers:
        while meeting.exists() and all(each.poll() is None for each in followers):
            time.sleep(POLL_SECONDS)
        return int(any(each.poll() for each in followers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Lend this machine to a run whose store it shares.")
    parser.add_argument("run", help="the run's id")
    parser.add_argument("machine", type=int, help="this machine's number; the one with the worker is 1")
    arguments = parser.parse_args()
    try:
        parser.exit(join(arguments.run, arguments.machine))
    except InputError as error:
        parser.error(str(error))
