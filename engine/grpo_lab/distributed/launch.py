"""Starting a run's other processes beneath its worker, joining them in a process group, and ending them."""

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

from grpo_lab.config.backends import chosen_parallelism, process_count
from grpo_lab.core.errors import InputError
from grpo_lab.distributed.process_group import ConnectionLost, ProcessGroup
from grpo_lab.distributed.rendezvous import (
    FAILURE,
    RENDEZVOUS_FOLDERS,
    Topology,
    mark_ended,
    start_followers,
    write_topology,
)
from grpo_lab.models.devices import choose_device
from grpo_lab.runs.reporter import Reporter

GROUP_TIMEOUT = timedelta(days=1)  # a process that ends closes its connections, which needs no time-out
JOINING_MINUTES = 30
POLL_SECONDS = 0.1
EXIT_SECONDS = 1.0  # a process that is killed closes its connections a moment before it is seen to have ended


@contextmanager
def leading(reporter: Reporter) -> Iterator[ProcessGroup]:
    run, config = reporter.run, reporter.run.config
    local, machines = process_count(config), config.backend.machines
    if local * machines == 1:
        yield ProcessGroup()
        return
    topology = Topology(local, machines, chosen_parallelism(config) == "fsdp", choose_device(config.device).type)
    where = f" on {machines} machines" if machines > 1 else ""
    reporter.record_setup({"processes": f"{'FSDP' if topology.shards else 'DDP'}, {topology.size} processes{where}"})
    rendezvous = run.folder / RENDEZVOUS_FOLDERS.replace("*", uuid.uuid4().hex[:8])  # cleared after a kill
    write_topology(rendezvous, topology)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, rendezvous, ignore_errors=True)
        followers = cleanup.enter_context(start_followers(rendezvous, range(1, local)))
        if machines > 1:
            command = f"python -m grpo_lab.distributed.rendezvous {run.id} NUMBER"
            reporter.record_notes([f"The other machines, numbered from 2, join with: {command}"])
        try:
            _wait_for_everyone(rendezvous, topology, followers)
            with joined(rendezvous, topology, rank=0) as process_group:
                yield process_group
        except RuntimeError:  # to the leader, a follower's end is only a closed connection
            if _one_was_killed(followers):  # first, as the others then fail too
                raise ConnectionLost from None
            if (rendezvous / FAILURE).exists():
                raise RuntimeError((rendezvous / FAILURE).read_text(encoding="utf-8")) from None
            raise


def _one_was_killed(followers: list[subprocess.Popen[bytes]]) -> bool:
    """A follower that ends itself exits with 0 or 1."""
    time.sleep(EXIT_SECONDS)
    return any(each.poll() not in (None, 0, 1) for each in followers)


@contextmanager
def joined(rendezvous: Path, topology: Topology, rank: int) -> Iterator[ProcessGroup]:
    """Accelerate takes over the process group that it finds, and reads the rest from the environment."""
    settings = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank % topology.local),
        "WORLD_SIZE": str(topology.size),
        "LOCAL_WORLD_SIZE": str(topology.local),
        "MASTER_ADDR": "localhost",  # which Accelerate insists on; the ranks meet through a file
    }
    if topology.machines == 1:  # the ranks trust whatever connects to them
        settings |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _loopback())
    environment, threads = dict(os.environ), torch.get_num_threads()
    torch.set_num_threads(max(1, threads // topology.local))
    os.environ |= settings | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if topology.device == "cuda":
        torch.cuda.set_device(rank % topology.local)
    (rendezvous / f"{rank}.ready").touch()
    store = dist.FileStore(str(rendezvous / "store"), -1)
    dist.init_process_group(
        "nccl" if topology.device == "cuda" else "gloo", store=store, rank=rank, world_size=topology.size
    )
    try:
        yield ProcessGroup(rank, topology.size, topology.shards, dist.new_group(backend="gloo", timeout=GROUP_TIMEOUT))
    finally:
        if rank == 0:  # a follower's group ends with its process
            mark_ended(rendezvous)
            dist.distributed_c10d._abort_process_group()  # destroying it would wait for ranks that may be gone
            os.environ.clear()
            os.environ.update(environment)
            torch.set_num_threads(threads)


def _wait_for_everyone(rendezvous: Path, topology: Topology, followers: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + 60 * JOINING_MINUTES
    while len(list(rendezvous.glob("*.ready"))) < topology.size - 1:
        if any(each.poll() is not None for each in followers) or (rendezvous / FAILURE).exists():
            raise RuntimeError("Another of the run's processes could not start.")
        if time.monotonic() > deadline:
            raise InputError(f"backend.machines: not all of them joined within {JOINING_MINUTES} minutes.")
        time.sleep(POLL_SECONDS)


def _loopback() -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if any(each.address == "127.0.0.1" for each in addresses))
