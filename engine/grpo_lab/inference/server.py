"""The inference process: one connection a request, each answered on its own thread."""

import os
import pickle
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, wait
from typing import Any

from grpo_lab.core.errors import LabError, WorkError
from grpo_lab.core.failures import explain
from grpo_lab.inference.handlers import handle
from grpo_lab.process.children import wait_for_parent_to_leave

AT_ONCE = threading.Semaphore(4)
VISITORS_AT_ONCE = threading.Semaphore(2)  # of those four


def _answer(connection: Connection) -> None:
    # Work never waits for its reader. A caller reads two streams in step, so one that held its place until it was
    # read could wait for ever on the other, which has no place yet.
    with connection, suppress(ConnectionError, EOFError), ThreadPoolExecutor(1) as writer:

        def send(message: Any) -> None:
            if wait([connection], timeout=0):  # a caller says nothing more, so it has left, which cancels the request
                raise BrokenPipeError
            writer.submit(connection.send_bytes, pickle.dumps(message))

        request, training, visitor = connection.recv()
        with VISITORS_AT_ONCE if visitor else nullcontext(), AT_ONCE:
            try:
                handle(request, training, send)
                send(None)
            except (BrokenPipeError, ConnectionResetError):
                raise
            except LabError as error:
                send(error)
            except Exception as error:
                traceback.print_exc()
                send(WorkError(str(explain(error))))


def _accept(listener: Listener) -> None:
    while True:
        with suppress(AuthenticationError, ConnectionError, EOFError):
            threading.Thread(target=_answer, args=[listener.accept()], daemon=True).start()


def main() -> None:
    with Listener(backlog=64, authkey=sys.stdin.buffer.readline().strip()) as listener:
        print(listener.address, flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe again, so it must not fill
        threading.Thread(target=_accept, args=[listener], daemon=True).start()
        wait_for_parent_to_leave()
    os._exit(0)  # without waiting for replies that nobody wants


if __name__ == "__main__":
    main()
