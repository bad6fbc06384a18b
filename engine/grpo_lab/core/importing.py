"""Importing a large library sooner."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(library: str) -> Iterator[None]:
    """Its objects live as long as the process, yet the collector would walk them as they load and again at exit.

    Only the first time, as what is alive then is never collected.
    """
    if library in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
