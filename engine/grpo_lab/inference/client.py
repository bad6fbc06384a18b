"""The web server's handle on the inference process, which starts on first use and again if it dies."""

import threading
from collections.abc import Iterator
from typing import Any

from grpo_lab.core.errors import WorkError
from grpo_lab.core.hardware import find_gpu
from grpo_lab.inference.messages import Request
from grpo_lab.process import rpc
from grpo_lab.runs.store import RunStore


class Inference:
    def __init__(self, store: RunStore) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._client: rpc.Client | None = None

    def stream(self, request: Request, visitor: bool = False) -> Iterator[Any]:
        """Work starts now, not at the first read, so two streams run side by side. Dropping a stream cancels it."""
        is_training = bool(self.store.queue())
        return _answers(self._started().call(request, is_training, visitor))

    def give_up_gpu(self) -> None:
        """Training has first call on the GPU. Only a process that ends gives all of its memory back."""
        if find_gpu():
            self.close()

    def close(self) -> None:
        with self._lock:
            if self._client:
                self._client.close()
                self._client = None

    def _started(self) -> rpc.Client:
        with self._lock:
            if self._client is None or not self._client.running:
                with (self.store.home / "inference.log").open("wb") as log:
                    self._client = rpc.Client("grpo_lab.inference.server", log)
            return self._client


def _answers(call: rpc.Call) -> Iterator[Any]:
    try:
        yield from call.items()
    except rpc.ProcessEnded:
        raise WorkError(
            "The model's process ended: memory ran out, or a run needed the GPU. Try again to restart it."
        ) from None
