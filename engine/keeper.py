"""A worker's small companion process: it writes the log with tokens hidden, and ends what the worker leaves behind.

A thread could do neither, as it would die with the worker and lose a crash's last words.
"""

import io
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import psutil

from engine.processes import kill_descendants, start_module
from engine.redaction import redact

POLL_SECONDS = 0.1
POLLS_A_CENSUS = 10  # listing descendants reads the system's whole process table
DRAIN_SECONDS = 5


def start_keeper() -> subprocess.Popen[bytes]:
    """From now on, all that this process and its children print goes through the keeper."""
    keeper = start_module("engine.keeper", str(os.getpid()))
    assert keeper.stdin
    for stream in (1, 2):
        os.dup2(keeper.stdin.fileno(), stream)
    return keeper


def _copy_output() -> None:
    for line in io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8", errors="replace", newline=""):
        with suppress(OSError):  # a full disk costs lines of the log, and must not block the worker
            os.write(1, redact(line).encode())


def _descendants_until_it_ends(pid: int) -> set[psutil.Process]:
    seen: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        for poll in count():
            if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
                break
            if poll % POLLS_A_CENSUS == 0:
                seen = {each for each in seen if each.is_running()} | set(worker.children(recursive=True))
            time.sleep(POLL_SECONDS)
    return seen - {psutil.Process()}


def _keep(pid: int) -> None:
    copying = threading.Thread(target=_copy_output, daemon=True)
    copying.start()
    for stray in _descendants_until_it_ends(pid):
        with suppress(psutil.Error):
            if stray.is_running():  # and not a newer process with its id
                kill_descendants(stray.pid)
                stray.kill()
    copying.join(DRAIN_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _keep(int(sys.argv[1]))
