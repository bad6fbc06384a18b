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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo_lab.core.errors import ConfigError, InputError, LabError, Stopped
from grpo_lab.core.failures import KILL_SIGNAL_CODE
from grpo_lab.process import rpc
from grpo_lab.process.plain_values import pickle_plainly

START_SECONDS = 120
POLL_SECONDS = 0.1
GRACE_SECONDS = 2
EXIT_SECONDS = 3
ORPHAN_SECONDS = 10  # past a deadline, by when a parent that was alive would have killed the sandbox
abandon_slow_calls = threading.Event()  # set when a run is asked to stop


class DeadlineError(InputError):
    pass


class Sandbox:
    def __init__(self, what: str, factory: Callable[..., Any], *arguments: Any) -> None:
        """The process starts at the first call, and again after a kill. `what` names it in errors."""
        self._what = what
        self._factory = factory
        self._arguments = arguments
        self._lock = threading.Lock()
        self._client: rpc.Client | None = None

    def call(self, method: str, *arguments: Any, seconds: float, what: str | None = None) -> Any:
        with self._lock:
            client = self._client or self._start()
            return self._call(client, method, arguments, seconds, what or self._what)

    @property
    def running(self) -> bool:
        return self._client is not None

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def _start(self) -> rpc.Client:
        client = self._client = rpc.Client("grpo_lab.process.sandbox")
        try:
            self._call(client, self._factory, self._arguments, START_SECONDS, f"Loading {self._what}")
        except LabError:
            self.close()
            raise
        return client

    def _call(self, client: rpc.Client, target: Any, arguments: tuple[Any, ...], seconds: float, what: str) -> Any:
        try:
            call = client.call(target, arguments, seconds)
        except Exception as error:
            raise InputError(f"{what} could not be sent its input: {describe(error)}") from None
        try:
            if _finishes_in_time(call, seconds):
                return call.result
        except ConfigError:  # it names its setting already
            raise
        except LabError as error:
            error.args = (f"{what} failed: {error}",)
            raise
        except rpc.UnreadableAnswer as error:
            raise InputError(f"{what} gave a value that cannot be read: {describe(error.reason)}") from None
        except rpc.ProcessEnded:
            ending = _how_it_ended(client.process)
            self.close()
            raise InputError(f"{what} {ending}.") from None
        except BaseException:  # a stop or Ctrl-C, with the call still running
            self.close()
            raise
        self.close()
        raise DeadlineError(f"{what} timed out after {seconds:g} s.")


def _finishes_in_time(call: rpc.Call, seconds: float) -> bool:
    began = time.monotonic()
    while time.monotonic() < began + seconds:
        if abandon_slow_calls.is_set() and time.monotonic() > began + GRACE_SECONDS:
            raise Stopped
        with suppress(queue.Empty):
            next(call.items(timeout=POLL_SECONDS), None)  # a sandbox streams nothing, so this waits for its result
            return True
    return False


def _how_it_ended(process: subprocess.Popen[bytes]) -> str:
    try:
        code = process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return "closed its process's connection"
    if code == KILL_SIGNAL_CODE:
        return "was killed, most likely because memory ran out"
    return f"ended its process (exit code {code})"


def describe(error: BaseException) -> str:
    """The error, and the last line of the person's own code that it passed through."""
    if isinstance(error, InputError):
        return str(error)
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""  # noqa: PTH119
    return f"{type(error).__name__}: {error}{place}"


def _as_lab_error(error: Exception) -> InputError:
    return InputError(describe(error))


def main() -> None:
    sys.dont_write_bytecode = True  # no __pycache__ in a person's folder, or in a run's copy of it
    hosted = None

    def handle(_send: rpc.Send, target: Any, arguments: tuple[Any, ...], seconds: float) -> Any:
        """The first call's target is the factory, and later ones name a method of what it made."""
        nonlocal hosted
        # Native code can keep the thread that watches the parent from running. This timer needs no interpreter.
        faulthandler.dump_traceback_later(seconds + ORPHAN_SECONDS, exit=True)
        if hosted is None:
            hosted = target(*arguments)
            return None
        return getattr(hosted, target)(*arguments)

    for call in rpc.incoming_calls():
        call.answer(handle, _as_lab_error, pickle_plainly)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
