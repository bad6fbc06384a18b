"""A worker's small companion process: it writes the log with tokens hidden, and ends what the worker leaves behind.

A thread could do neither, as it would die with the worker and lose a crash's last words.
"""

import io
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TextIO

import psutil

from grpo_lab.core.redaction import redact
from grpo_lab.process.children import kill_descendants, start_module

POLL_SECONDS = 0.1
POLLS_A_CENSUS = 10  # listing descendants reads the system's whole process table
DRAIN_SECONDS = 5
MAX_LOG_BYTES = 10 * 2**20
HEAD_BYTES, TAIL_BYTES = 2**20, 4 * 2**20  # what stays of a log that has reached the limit
MAX_LINE = 2**21  # characters
LINE_TAIL = 2**16
LONGEST_SECRET = 2**13
CUT = "\n[Some output is left out here, as there was too much.]\n"


def start_log_relay() -> subprocess.Popen[bytes]:
    """From now on, all that this process and its children print goes through the relay."""
    relay = start_module("grpo_lab.process.log_relay", str(os.getpid()))
    assert relay.stdin
    for stream in (1, 2):
        os.dup2(relay.stdin.fileno(), stream)
    return relay


def _copy_output() -> None:
    log = _log_file()
    for text in _redacted(io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8", errors="replace", newline="")):
        with suppress(OSError):  # a full disk costs lines of the log, and must not block the worker
            data = text.encode()
            if log and os.fstat(1).st_size + len(data) > MAX_LOG_BYTES:
                _drop_the_middle(log)
                data = data[-TAIL_BYTES:].decode(errors="ignore").encode()
            os.write(1, data)


def _redacted(output: TextIO) -> Iterator[str]:
    """Each line, or the two ends of a very long one. A secret that is cut in two is not recognised, so margins go."""
    while line := output.readline(MAX_LINE):
        if len(line) < MAX_LINE:
            yield redact(line)
            continue
        yield redact(line)[:-LONGEST_SECRET] + CUT
        while not line.endswith(("\n", "\r")):
            more = output.readline(MAX_LINE)
            if not more:
                break
            line = line[-LINE_TAIL:] + more
        yield redact(line[-LINE_TAIL:])[LONGEST_SECRET:]


def _log_file() -> Path | None:
    """What stdout is, if it is a file. It is open for writing only, and must be read to be shortened."""
    with suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if os.path.samestat(os.fstat(1), Path(file.path).stat()):
                return Path(file.path)
    return None


def _drop_the_middle(log: Path) -> None:
    """In place, as others hold the file open."""
    size = os.fstat(1).st_size
    if size <= HEAD_BYTES + TAIL_BYTES:
        return
    with log.open("r+b") as file:
        head = file.read(HEAD_BYTES).decode(errors="ignore")  # each cut may go through a character
        file.seek(size - TAIL_BYTES)
        tail = file.read().decode(errors="ignore")
        file.seek(0)
        file.write((head + CUT + tail).encode())
        file.truncate()
    os.lseek(1, 0, os.SEEK_END)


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
