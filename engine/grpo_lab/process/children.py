"""Starting the engine's child processes, and ending them with their parent."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

CHILD_ENVIRONMENT = {
    # By default glibc hands each large tensor's pages back to the system, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # Its caches of small blocks keep freed tensors from merging, which wastes a sixth of the peak.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "PYTHONUTF8": "1",
}


def start_module(module: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Run `python -m module`. The child's stdin is a pipe that closes when this process ends, however it does."""
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],  # -P: a user's own engine.py must not shadow ours
        env=CHILD_ENVIRONMENT | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(search_path)},
        stdin=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the parent, which winds its children down in order
        **streams,
    )


def take_leave(child: subprocess.Popen[bytes]) -> None:
    """Close the child's stdin in a way that it can tell from this process's death, and wait for it to end."""
    child.communicate(b"\n")


def wait_for_parent_to_leave() -> bool:
    """Whether it took its leave, and was not killed."""
    took_leave = False
    while os.read(sys.stdin.fileno(), 1024):
        took_leave = True
    return took_leave


def kill_descendants(pid: int, spare: int | None = None) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):  # one that has just ended must not spare the rest
                if child.pid != spare:
                    child.kill()
