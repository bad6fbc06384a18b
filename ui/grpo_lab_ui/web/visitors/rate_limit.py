"""A limit on how often something may happen in a minute."""

import threading
import time
from collections import deque

WINDOW_SECONDS = 60


class RateLimit:
    """`in_all` is for everyone together, so it holds against a caller who keeps changing address."""

    def __init__(self, each: int, in_all: int) -> None:
        self.each, self.in_all = each, in_all
        self._times: deque[float] = deque()
        self._callers: deque[str] = deque()
        self._lock = threading.RLock()

    def has_room(self, caller: str) -> bool:
        with self._lock:
            while self._times and self._times[0] <= time.monotonic() - WINDOW_SECONDS:
                self._times.popleft()
                self._callers.popleft()
            return len(self._callers) < self.in_all and self._callers.count(caller) < self.each

    def take(self, caller: str) -> bool:
        """Counts one, if there is room for it."""
        with self._lock:
            if has_room := self.has_room(caller):
                self._times.append(time.monotonic())
                self._callers.append(caller)
            return has_room
