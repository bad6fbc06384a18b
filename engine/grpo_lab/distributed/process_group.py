"""The processes of one run. The worker leads: it alone has the environment, scores, decides and writes.

The others follow. Whenever one waits for the leader's next message, it also serves the leader's calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.utils import gather_object


class ConnectionLost(RuntimeError):
    """Another process has ended, which is its fault and not this one's."""

    def __init__(self) -> None:
        super().__init__("Another of the run's processes was killed, or its machine is out of reach.")


@contextmanager
def _exchanging() -> Iterator[None]:
    """PyTorch gives a closed connection no type of its own, so it is known by where it is raised."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionLost from error


class _Call(NamedTuple):
    service: str
    argument: Any


@dataclass
class ProcessGroup:
    """By default, the worker alone."""

    rank: int = 0
    size: int = 1
    shards: bool = False  # FSDP
    channel: Any = None  # a gloo group, where one may wait for as long as scoring or validation takes
    services: dict[str, Callable[[Any], Any]] = field(default_factory=dict)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def tell(self, messages: Sequence[Any] | None) -> Any:
        """The leader gives a message for each rank, and the others None. Each gets its own."""
        if self.size == 1 and messages:
            return messages[0]
        received = [None]
        with _exchanging():
            dist.scatter_object_list(received, messages and list(messages), src=0, group=self.channel)
        return received[0]

    def tell_all(self, message: Any) -> Any:
        return self.tell([message] * self.size)

    def listen(self) -> Any:
        while isinstance(message := self.tell(None), _Call):
            self._serve(message)
        return message

    def call(self, service: str, arguments: Sequence[Any] | None = None) -> list[Any]:
        """The leader has every rank run a service, each with its own argument."""
        arguments = arguments or [None] * self.size
        if self.size == 1:
            return [self.services[service](arguments[0])]
        results = self._serve(self.tell([_Call(service, argument) for argument in arguments]))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank calls it with some values, in one dimension, and gets them all."""
        if self.size == 1:
            return values
        return torch.cat(gather_object([values.cpu()])).to(values.device)

    def _serve(self, call: _Call) -> list[Any]:
        try:
            result = self.services[call.service](call.argument)
        except Exception as error:  # the leader raises it, once every rank is ready for its next message
            result = error
        results = [None] * self.size
        with _exchanging():
            dist.gather_object(result, results if self.leads else None, dst=0, group=self.channel)
        return results
