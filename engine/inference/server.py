"""The inference process: one connection a request, each answered on its own thread."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener

from engine.errors import LabError, WorkError
from engine.failures import explain
from engine.inference.handlers import handle
from engine.processes import wait_for_parent_to_leave

AT_ONCE = threading.Semaphore(4)


def _answer(connection: Connection) -> None:
    with connection, suppress(ConnectionError, EOFError), AT_ONCE:  # a caller that leaves cancels its request
        request, training = connection.recv()
        try:
            handle(request, training, connection.send)
            connection.send(None)
        except (BrokenPipeError, ConnectionResetError):
            raise
        except LabError as error:
            connection.send(error)
        except Exception as error:
            traceback.print_exc()
            connection.send(WorkError(str(explain(error))))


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
