"""A child that answers each call on its own thread, with one of the functions here."""

import itertools
import os
import sys
import threading
import time

from grpo_lab.core.errors import WorkError
from grpo_lab.process import rpc

was_cancelled = threading.Event()


def echo(send, items, result):
    print("noise on stdout", sys.stdin.read())
    for item in items:
        send(item)
    return result


def fail(send, error):
    raise error


def count_for_ever(send):
    try:
        for number in itertools.count():
            send(number)
            time.sleep(0.01)
    except rpc.Cancelled:
        was_cancelled.set()
        raise


def wait_for_a_cancellation(send):
    has_happened = was_cancelled.wait(60)
    was_cancelled.clear()
    return has_happened


def die(send):
    os._exit(3)


def handle(send, name, *arguments):
    return globals()[name](send, *arguments)


def as_lab_error(error):
    return WorkError(f"not ours: {error!r}")


if __name__ == "__main__":
    for call in rpc.incoming_calls():
        threading.Thread(target=call.answer, args=[handle, as_lab_error], daemon=True).start()
