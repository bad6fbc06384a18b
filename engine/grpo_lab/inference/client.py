"""The web server's handle on the inference process, which starts on first use and again if it dies."""

import secrets
import subprocess
import threading
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection
from typing import Any

from grpo_lab.core.errors import LabError, WorkError
from grpo_lab.core.hardware import find_gpu
from grpo_lab.inference.messages import Request
from grpo_lab.process.children import start_module
from grpo_lab.runs.store import RunStore


class Inference:
    def __init__(self, store: RunStore) -> None:
        self.store = store
        self._key = secrets.token_hex(16).encode()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._address = ""

    def stream(self, request: Request, visitor: bool = False) -> Iterator[Any]:
        """Work starts now, not at the first read, so two streams run side by side."""
        connection = Client(self._started(), authkey=self._key)
        connection.send((request, bool(self.store.queue()), visitor))
        return self._receive(connection)

    def give_up_gpu(self) -> None:
        """Training has first call on the GPU. Only a process that ends gives all of its memory back."""
        if find_gpu():
            self.close()

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.communicate()
                self._process = None

    def _started(self) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                with (self.store.home / "inference.log").open("wb") as log:
                    self._process = start_module("grpo_lab.inference.server", stdout=subprocess.PIPE, stderr=log)
                assert self._process.stdin and self._process.stdout
                self._process.stdin.write(self._key + b"\n")
                self._process.stdin.flush()
                self._address = self._process.stdout.readline().decode().strip()
            return self._address

    def _receive(self, connection: Connection) -> Iterator[Any]:
        with connection:
            try:
                while (message := connection.recv()) is not None:
                    if isinstance(message, LabError):
                        raise message
                    yield message
            except (EOFError, ConnectionError):
                raise WorkError(
                    "The model's process ended: memory ran out, or a run needed the GPU. Try again to restart it."
                ) from None
