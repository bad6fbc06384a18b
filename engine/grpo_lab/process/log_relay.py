"""A worker's small companion process: it writes the log with tokens hidden, and ends what the worker leaves behind.

A thread could do neither, as it would die with the worker and lose a crash's last words.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import psutil

from grpo_lab.core.redaction import redact
from grpo_lab.process.children import kill_descendants, start_module, take_stdout, watch_parent

CENSUS_SECONDS = 1  # listing descendants reads the system's whole process table
DRAIN_SECONDS = 5
MAX_LOG_BYTES = 10 * 2**20
HEAD_BYTES, TAIL_BYTES = 2**20, 4 * 2**20  # what stays of a log that has reached the limit
MAX_LINE = 2**21  # characters
LINE_TAIL = 2**16
LONGEST_SECRET = 2**13
CUT = "\n[Some output is left out here, as there was too much.]\n"


def start_log_relay() -> subprocess.Popen[bytes]:
    """From now on, all that this process and its children print goes through the relay."""
    read_end, write_end = os.pipe()
    # Only the three standard streams can be handed over on every system. The relay's stdin is for watching us, so our
    # output reaches it as its stdout, and it writes the log to its stderr.
    relay = start_module("grpo_lab.process.log_relay", str(os.getpid()), stdout=read_end, stderr=1)
    os.dup2(write_end, 1)
    os.dup2(write_end, 2)
    os.close(read_end)
    os.close(write_end)
    if sys.platform != "win32" and relay.stdin:
        os.register_at_fork(after_in_child=relay.stdin.close)  # a fork that kept it open would hide our death
    return relay


def _copy_output(output: TextIO) -> None:
    log = _log_file()
    for text in _redacted(output):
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
    """They are listed while the worker lives, as afterwards nothing says whose they were."""
    has_ended = threading.Event()
    watch_parent(on_end=lambda _: has_ended.set())
    seen: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        while not has_ended.is_set():
            seen = {each for each in seen if each.is_running()}
            seen.update(worker.children(recursive=True))
            has_ended.wait(CENSUS_SECONDS)
    return seen - {psutil.Process()}


def main(pid: int) -> None:
    output = os.fdopen(take_stdout(), encoding="utf-8", errors="replace", newline="")
    copying = threading.Thread(target=_copy_output, args=[output], daemon=True)
    copying.start()
    for stray in _descendants_until_it_ends(pid):
        with suppress(psutil.Error):
            if stray.is_running():  # and not a newer process with its id
                kill_descendants(stray.pid)
                stray.kill()
    copying.join(DRAIN_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
