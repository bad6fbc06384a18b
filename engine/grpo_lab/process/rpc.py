"""Calls to a child process, over its stdin and stdout.

The parent makes a `Client`, and the child loops over `incoming_calls()`. A call streams any number of items, and ends
with a result or an error. Each message has a header with its call's number and its length, so calls can run side by
side, and a message that cannot be unpickled harms no other.
"""

import itertools
import os
import pickle
import queue
import struct
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import IO, Any, NamedTuple

from grpo_lab.core.errors import LabError
from grpo_lab.process.children import kill_tree, start_module, take_stdout, watch_parent

HEADER = struct.Struct("!QBQ")  # the call's number, the kind, the payload's length
READ_BYTES = 2**20


class Kind(IntEnum):
    CALL = 0  # from the parent
    CANCEL = 1
    ITEM = 2  # from the child
    RESULT = 3
    ERROR = 4


class Message(NamedTuple):
    call: int
    kind: int
    payload: bytes = b""


Mailbox = queue.SimpleQueue[Message | None]  # None says that nothing more will come
Send = Callable[[Any], None]


class ProcessEnded(Exception):
    """The child ended, or closed its pipe, before it had answered."""


class UnreadableAnswer(Exception):
    """What the child sent cannot be unpickled here."""

    def __init__(self, reason: Exception) -> None:
        super().__init__(reason)
        self.reason = reason


class Cancelled(Exception):
    """Raised in the child by `send`, once the caller has left."""


# The parent's side


class Client:
    """Starts `python -m module`. The child is killed by `close()`, or when nothing refers to its client any more."""

    def __init__(self, module: str, log: IO[bytes] | None = None) -> None:
        self.process = start_module(module, stdout=subprocess.PIPE, stderr=log)
        self._numbers = itertools.count()
        self._outbox: Mailbox = queue.SimpleQueue()
        self._inboxes: dict[int, Mailbox] = {}
        self._ended = threading.Event()
        self.close = weakref.finalize(self, _close, self.process, self._outbox)
        # Both pipes have threads, as either can block for ever.
        threading.Thread(target=_write_all, args=[self.process.stdin, self._outbox], daemon=True).start()
        threading.Thread(target=_deliver, args=[self.process.stdout, self._inboxes, self._ended], daemon=True).start()

    @property
    def running(self) -> bool:
        return not self._ended.is_set() and self.process.poll() is None

    def call(self, *arguments: Any) -> "Call":
        """Returns at once. The child's work never waits for its answers to be read."""
        payload = pickle.dumps(arguments)
        number = next(self._numbers)
        inbox: Mailbox = queue.SimpleQueue()
        self._inboxes[number] = inbox
        if self._ended.is_set():
            inbox.put(None)
        self._outbox.put(Message(number, Kind.CALL, payload))
        call = Call(inbox)
        weakref.finalize(call, self._cancel, number)
        return call

    def _cancel(self, number: int) -> None:
        is_unfinished = self._inboxes.pop(number, None) is not None
        if is_unfinished:
            self._outbox.put(Message(number, Kind.CANCEL))


class Call:
    """A call in progress. Dropping it cancels it."""

    def __init__(self, inbox: Mailbox) -> None:
        self._inbox = inbox
        self.result: Any = None

    def items(self, timeout: float | None = None) -> Iterator[Any]:
        """What the child streams. After the last item `result` is set, or the child's error is raised.

        A silence of `timeout` seconds raises `queue.Empty`, and the call goes on.
        """
        while True:
            message = self._inbox.get(timeout=timeout)
            if message is None:
                raise ProcessEnded
            try:
                value = pickle.loads(message.payload)
            except Exception as error:
                raise UnreadableAnswer(error) from None
            if message.kind == Kind.ERROR:
                raise value
            if message.kind == Kind.RESULT:
                self.result = value
                return
            yield value


def _write_all(pipe: IO[bytes], outbox: Mailbox) -> None:
    with suppress(OSError), pipe:  # the reader reports a death
        for message in iter(outbox.get, None):
            _write(pipe, message)


def _deliver(pipe: IO[bytes], inboxes: dict[int, Mailbox], ended: threading.Event) -> None:
    try:
        with pipe:
            for message in _read_all(pipe):
                inbox = inboxes.get(message.call)
                if message.kind != Kind.ITEM:
                    inboxes.pop(message.call, None)
                if inbox is not None:
                    inbox.put(message)
    finally:
        ended.set()
        for inbox in inboxes.copy().values():
            inbox.put(None)


def _close(process: subprocess.Popen[bytes], outbox: Mailbox) -> None:
    kill_tree(process)
    outbox.put(None)


# The child's side


class IncomingCall:
    def __init__(self, message: Message, reply: Callable[[Message], None]) -> None:
        self._message = message
        self._reply = reply
        self.is_cancelled = False

    def answer(
        self,
        handler: Callable[..., Any],
        as_lab_error: Callable[[Exception], LabError],
        encode: Callable[[Any], bytes] = pickle.dumps,
    ) -> None:
        """Runs `handler(send, *arguments)`. Our errors reach the caller as they are, and others by `as_lab_error`."""
        number = self._message.call

        def send(item: Any) -> None:
            if self.is_cancelled:
                raise Cancelled
            self._reply(Message(number, Kind.ITEM, encode(item)))

        try:
            try:
                result = handler(send, *pickle.loads(self._message.payload))
                last = Message(number, Kind.RESULT, encode(result))
            except LabError as error:
                last = Message(number, Kind.ERROR, encode(error))
        except Cancelled:
            return
        except Exception as error:  # also if the result or our error could not be pickled
            last = Message(number, Kind.ERROR, encode(as_lab_error(error)))
        self._reply(last)


def incoming_calls() -> Iterator[IncomingCall]:
    """Never ends: the process exits when its parent does, even in the middle of a call."""
    outgoing = os.fdopen(take_stdout(), "wb")
    writing = threading.Lock()
    waiting: queue.SimpleQueue[IncomingCall] = queue.SimpleQueue()
    unfinished: weakref.WeakValueDictionary[int, IncomingCall] = weakref.WeakValueDictionary()

    def reply(message: Message) -> None:
        with writing, suppress(BrokenPipeError):  # the parent has gone, so this process is about to exit
            _write(outgoing, message)

    def receive(pipe: IO[bytes]) -> None:
        for message in _read_all(pipe):
            if message.kind == Kind.CALL:
                call = IncomingCall(message, reply)
                unfinished[message.call] = call
                waiting.put(call)
            else:
                with suppress(KeyError):  # it has just finished
                    unfinished[message.call].is_cancelled = True

    watch_parent(read_messages=receive)
    while True:
        yield waiting.get()


# Messages in a pipe


def _write(pipe: IO[bytes], message: Message) -> None:
    pipe.write(HEADER.pack(message.call, message.kind, len(message.payload)) + message.payload)
    pipe.flush()


def _read_all(pipe: IO[bytes]) -> Iterator[Message]:
    with suppress(EOFError):
        while True:
            call, kind, length = HEADER.unpack(_read_exactly(pipe, HEADER.size))
            yield Message(call, kind, _read_exactly(pipe, length))


def _read_exactly(pipe: IO[bytes], length: int) -> bytes:
    parts = []
    while length:
        part = pipe.read(min(length, READ_BYTES))
        if not part:
            raise EOFError
        parts.append(part)
        length -= len(part)
    return b"".join(parts)
