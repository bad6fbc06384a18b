"""An object that lives in a child process, where each call has a deadline and can be killed.

It guards against code that hangs or crashes. It is no barrier to code that means harm.
"""

import faulthandler
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from grpo_lab.core.errors import InputError, Stopped
from grpo_lab.core.failures import KILL_SIGNAL_CODE
from grpo_lab.process import sandbox_messages as messages
from grpo_lab.process.children import kill_descendants, start_module

START_SECONDS = 120
GRACE_SECONDS = 2
EXIT_SECONDS = 3
ORPHAN_SECONDS = 10  # past a deadline, by when a parent that was alive would have killed the sandbox
abandon_slow_calls = threading.Event()  # set when a run is asked to stop
Inbox = queue.SimpleQueue[bytes | None]  # None comes last


class DeadlineError(InputError):
    pass


class Sandbox:
    def __init__(self, what: str, factory: Callable[..., Any], *arguments: Any) -> None:
        """The process starts at the first call, and again after a kill. `what` names it in errors."""
        self._what, self._recipe = what, (factory, arguments)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, method: str, *arguments: Any, seconds: float, what: str | None = None) -> Any:
        with self._lock:
            if self._process is None:
                self._start()
            return self._exchange((method, arguments), seconds, what or self._what)

    @property
    def running(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        if self._process:
            self._kill()
            self._process = None

    def _start(self) -> None:
        self._process = start_module("grpo_lab.process.sandbox", stdout=subprocess.PIPE)
        self._answers: Inbox = queue.SimpleQueue()
        self._calls: Inbox = queue.SimpleQueue()
        self._kill = weakref.finalize(self, _kill_tree, self._process, self._calls)
        # Both pipes have threads, as either can block for ever.
        threading.Thread(target=_read_all, args=[self._process.stdout, self._answers], daemon=True).start()
        threading.Thread(target=_write_all, args=[self._process.stdin, self._calls], daemon=True).start()
        try:
            self._exchange(self._recipe, START_SECONDS, f"Loading {self._what}")
        except InputError:
            self.close()
            raise

    def _exchange(self, message: Any, seconds: float, what: str) -> Any:
        began = time.monotonic()
        try:
            self._calls.put(messages.encode((*message, seconds)))
        except Exception as failure:
            raise InputError(f"{what} could not be sent its input: {describe(failure)}") from None
        try:
            answer = self._wait(began, seconds, what)
            if answer is None:
                raise InputError(f"{what} {self._ending()}.")
        except BaseException:
            self.close()
            raise
        try:
            value, error = messages.decode(answer)
        except Exception as failure:
            raise InputError(f"{what} gave a value that cannot be read: {describe(failure)}") from None
        if error:
            raise InputError(f"{what} failed: {error}")
        return value

    def _ending(self) -> str:
        try:
            code = self._process.wait(EXIT_SECONDS) if self._process else KILL_SIGNAL_CODE
        except subprocess.TimeoutExpired:
            return "closed its process's connection"
        if code == KILL_SIGNAL_CODE:
            return "was killed, most likely because memory ran out"
        return f"ended its process (exit code {code})"

    def _wait(self, began: float, seconds: float, what: str) -> bytes | None:
        while (waited := time.monotonic() - began) < seconds:
            if waited > GRACE_SECONDS and abandon_slow_calls.is_set():
                raise Stopped
            with suppress(queue.Empty):
                return self._answers.get(timeout=0.1)
        raise DeadlineError(f"{what} timed out after {seconds:g} s.")


def describe(error: BaseException) -> str:
    """The error, and the last line of the person's own code that it passed through."""
    if isinstance(error, InputError):
        return str(error)
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""  # noqa: PTH119
    return f"{type(error).__name__}: {error}{place}"


def _write_all(stream: IO[bytes], outbox: Inbox) -> None:
    with suppress(OSError), stream:  # the reader reports a death
        for data in iter(outbox.get, None):
            messages.write(stream, data)


def _read_all(stream: IO[bytes], inbox: Inbox) -> None:
    try:
        with stream, suppress(EOFError):
            while True:
                inbox.put(messages.read(stream))
    finally:
        inbox.put(None)


def _kill_tree(process: subprocess.Popen[bytes], calls: Inbox) -> None:
    if process.poll() is None:
        kill_descendants(process.pid)
        process.kill()
    process.wait()
    calls.put(None)


def _serve() -> None:
    # The pipes are ours alone: what the hosted code prints goes to the log, and it reads nothing.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.dont_write_bytecode = True  # no __pycache__ in a person's folder, or in a run's copy of it
    calls: Inbox = queue.SimpleQueue()

    def listen() -> None:
        _read_all(incoming, calls)
        kill_descendants(os.getpid())
        os._exit(0)  # the parent is gone, though the hosted code may be in a loop

    threading.Thread(target=listen, daemon=True).start()
    hosted = None
    for call in iter(calls.get, None):
        try:
            target, arguments, seconds = messages.decode(call)
            # Native code can keep `listen` from ever running. This timer needs no interpreter, so no orphan spins on.
            faulthandler.dump_traceback_later(seconds + ORPHAN_SECONDS, exit=True)
            if hosted is None:
                hosted, value = target(*arguments), None
            else:
                value = getattr(hosted, target)(*arguments)
            answer = messages.encode_answer((value, None))
        except Exception as error:
            answer = messages.encode((None, describe(error)))
        messages.write(outgoing, answer)
        faulthandler.cancel_dump_traceback_later()
    kill_descendants(os.getpid())


if __name__ == "__main__":
    _serve()
