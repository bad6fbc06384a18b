"""Starting a child process, and ending it with its parent.

A child's stdin is a pipe from its parent. The system closes it when the parent ends, however that happens.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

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
STOP = b"stop"


def start_module(module: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Run `python -m module`. The child should begin with `watch_parent`."""
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],  # -P: a user's own files must not shadow our modules
        env=CHILD_ENVIRONMENT | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(search_path)},
        stdin=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the parent, which winds its children down in order
        **streams,
    )


def stop_and_wait(child: subprocess.Popen[bytes]) -> None:
    """Ask the child to end, in a way that it can tell from this process's death."""
    child.communicate(STOP)


def kill_tree(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        kill_descendants(child.pid)
        child.kill()
    child.wait()


def kill_descendants(pid: int, spare: int | None = None) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):  # one that has just ended must not spare the rest
                if child.pid != spare:
                    child.kill()


def exit_now(code: int = 0, spare: int | None = None) -> NoReturn:
    """End this process and its descendants, whatever its other threads are doing."""
    kill_descendants(os.getpid(), spare)
    os._exit(code)


def watch_parent(
    on_end: Callable[[bool], None] | None = None, read_messages: Callable[[IO[bytes]], None] | None = None
) -> None:
    """Exit when the parent ends or asks for it. Or call `on_end` then, with whether it asked.

    `read_messages` is for a parent that has more to say, and reads the pipe until it closes.
    """
    # The pipe moves away from stdin, so that no other code reads it. Also, on Windows, importing NumPy or SciPy hangs
    # while a thread is blocked on stdin itself.
    pipe = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        was_asked_to_stop = False
        with suppress(OSError):
            if read_messages:
                read_messages(pipe)
            was_asked_to_stop = pipe.read() == STOP
        if on_end:
            on_end(was_asked_to_stop)
        else:
            exit_now()

    threading.Thread(target=watch, daemon=True).start()


def take_stdout() -> int:
    """Returns a descriptor for what stdout was. From now on, whatever is printed goes to stderr."""
    descriptor = os.dup(1)
    os.dup2(2, 1)
    return descriptor
