"""Where a run's processes find each other: a hidden folder of the run, which lasts as long as they do.

On each machine but the first, `python -m grpo_lab.distributed.rendezvous RUN NUMBER` starts its share of them.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.process.children import kill_tree, start_module
from grpo_lab.runs.store import RunStore

RENDEZVOUS_FOLDERS = ".rendezvous.*"
TOPOLOGY = "topology.json"
FAILURE = "failure.txt"
POLL_SECONDS = 0.2


class Topology(NamedTuple):
    local: int  # processes on each machine
    machines: int
    shards: bool
    device: str

    @property
    def size(self) -> int:
        return self.local * self.machines


def write_topology(rendezvous: Path, topology: Topology) -> None:
    write_text(rendezvous / TOPOLOGY, json.dumps(topology._asdict()))


def read_topology(rendezvous: Path) -> Topology:
    return Topology(**json.loads((rendezvous / TOPOLOGY).read_bytes()))


def mark_ended(rendezvous: Path) -> None:
    """The leader does this before it closes its connections. Deleting works on a full disk too."""
    (rendezvous / TOPOLOGY).unlink(missing_ok=True)


def has_ended(rendezvous: Path) -> bool:
    return not (rendezvous / TOPOLOGY).exists()


@contextmanager
def start_followers(rendezvous: Path, ranks: Iterable[int]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """They hold nothing that needs saving, so they are simply killed. Each also ends itself if this process does."""
    with ExitStack() as cleanup:
        followers = []
        for rank in ranks:
            follower = start_module("grpo_lab.training.follower", str(rendezvous), str(rank))
            cleanup.enter_context(follower)
            cleanup.callback(kill_tree, follower)
            followers.append(follower)
        yield followers


def join(run_id: str, machine: int) -> int:
    """Waits for the run to start, and serves it until it ends or stops. Returns an exit code."""
    run = RunStore().get(run_id)
    if not 2 <= machine <= run.config.backend.machines:
        raise InputError(f"Run {run.id} has no machine {machine}: backend.machines is {run.config.backend.machines}.")
    rendezvous = _wait_for_rendezvous(run.folder)
    local = read_topology(rendezvous).local
    with start_followers(rendezvous, range((machine - 1) * local, machine * local)) as followers:
        while rendezvous.exists() and all(each.poll() is None for each in followers):
            time.sleep(POLL_SECONDS)
        return int(any(each.poll() for each in followers))


def _wait_for_rendezvous(run_folder: Path) -> Path:
    while True:
        for file in run_folder.glob(f"{RENDEZVOUS_FOLDERS}/{TOPOLOGY}"):
            return file.parent
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Lend this machine to a run whose store it shares.")
    parser.add_argument("run", help="the run's id")
    parser.add_argument("machine", type=int, help="this machine's number; the one with the worker is 1")
    arguments = parser.parse_args()
    try:
        parser.exit(join(arguments.run, arguments.machine))
    except InputError as error:
        parser.error(str(error))
