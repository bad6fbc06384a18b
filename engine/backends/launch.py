"""Starting a run's other processes beneath its worker, joining them in a team, and ending them."""

import os
import shutil
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from engine.backends.meeting import FAILURE, MEETINGS, Layout, mark_ended, start_followers, write_layout
from engine.backends.support import chosen_parallelism, process_count
from engine.backends.team import ConnectionLost, Team
from engine.errors import InputError
from engine.models.devices import choose_device
from engine.training.reporter import Reporter

PATIENCE = timedelta(days=1)  # a process that ends closes its connections, which needs no time-out
JOINING_MINUTES = 30
POLL_SECONDS = 0.1
EXIT_SECONDS = 1.0  # a process that is killed closes its connections a moment before it is seen to have ended


@contextmanager
def leading(reporter: Reporter) -> Iterator[Team]:
    run, config = reporter.run, reporter.run.config
    local, machines = process_count(config), config.backend.machines
    if local * machines == 1:
        yield Team()
        return
    layout = Layout(local, machines, chosen_parallelism(config) == "fsdp", choose_device(config.device).type)
    where = f" on {machines} machines" if machines > 1 else ""
    reporter.record_setup({"processes": f"{'FSDP' if layout.shards else 'DDP'}, {layout.size} processes{where}"})
    meeting = run.folder / MEETINGS.replace("*", uuid.uuid4().hex[:8])  # a name that is cleared after a kill
    write_layout(meeting, layout)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, meeting, ignore_errors=True)
        followers = cleanup.enter_context(start_followers(meeting, range(1, local)))
        if machines > 1:
            command = f"python -m engine.backends.meeting {run.id} NUMBER"
            reporter.record_notes([f"The other machines, numbered from 2, join with: {command}"])
        try:
            _wait_for_everyone(meeting, layout, followers)
            with joined(meeting, layout, rank=0) as team:
                yield team
        except RuntimeError:  # to the leader, a follower's end is only a closed connection
            if _one_was_killed(followers):  # first, as the others then fail too
                raise ConnectionLost from None
            if (meeting / FAILURE).exists():
                raise RuntimeError((meeting / FAILURE).read_text(encoding="utf-8")) from None
            raise


def _one_was_killed(followers: list[subprocess.Popen[bytes]]) -> bool:
    """A follower that ends itself exits with 0 or 1."""
    time.sleep(EXIT_SECONDS)
    return any(each.poll() not in (None, 0, 1) for each in followers)


@contextmanager
def joined(meeting: Path, layout: Layout, rank: int) -> Iterator[Team]:
    """Accelerate takes over the process group that it finds, and reads the rest from the environment."""
    variables = {"RANK": rank, "LOCAL_RANK": rank % layout.local, "WORLD_SIZE": layout.size}
    settings = {name: str(value) for name, value in (variables | {"LOCAL_WORLD_SIZE": layout.local}).items()}
    settings["MASTER_ADDR"] = "localhost"  # which Accelerate insists on; the ranks meet through a file
    if layout.machines == 1:  # the ranks trust whatever connects to them
        settings |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _loopback())
    environment, threads = dict(os.environ), torch.get_num_threads()
    torch.set_num_threads(max(1, threads // layout.local))
    os.environ |= settings | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if layout.device == "cuda":
        torch.cuda.set_device(rank % layout.local)
    (meeting / f"{rank}.ready").touch()
    store = dist.FileStore(str(meeting / "store"), -1)
    dist.init_process_group(
        "nccl" if layout.device == "cuda" else "gloo", store=store, rank=rank, world_size=layout.size
    )
    try:
        yield Team(rank, layout.size, layout.shards, dist.new_group(backend="gloo", timeout=PATIENCE))
    finally:
        if rank == 0:  # a follower's group ends with its process
            mark_ended(meeting)
            dist.distributed_c10d._abort_process_group()  # destroying it would wait for ranks that may be gone
            os.environ.clear()
            os.environ.update(environment)
            torch.set_num_threads(threads)


def _wait_for_everyone(meeting: Path, layout: Layout, followers: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + 60 * JOINING_MINUTES
    while len(list(meeting.glob("*.ready"))) < layout.size - 1:
        if any(each.poll() is not None for each in followers) or (meeting / FAILURE).exists():
            raise RuntimeError("Another of the run's processes could not start.")
        if time.monotonic() > deadline:
            raise InputError(f"backend.machines: not all of them joined within {JOINING_MINUTES} minutes.")
        time.sleep(POLL_SECONDS)


def _loopback() -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if any(each.address == "127.0.0.1" for each in addresses))
