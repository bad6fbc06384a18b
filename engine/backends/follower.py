"""A run's process other than the worker: it samples and trains on what the leader sends, and writes nothing."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from engine.backends.meeting import FAILURE, has_ended, read_layout
from engine.importing import importing
from engine.processes import kill_descendants, wait_for_parent_to_leave
from engine.runs.run import Run


def _follow(meeting: Path, rank: int) -> None:
    with importing("torch"):
        from engine.backends.launch import joined  # these take seconds, so the parent is watched first
        from engine.training.pipeline import follow_run

    with joined(meeting, read_layout(meeting), rank) as team:
        follow_run(Run(meeting.parent), team)


def _end(code: int) -> None:
    kill_descendants(os.getpid())
    os._exit(code)


def _end_with_parent() -> None:
    wait_for_parent_to_leave()
    _end(0)


def main(meeting: Path, rank: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _follow(meeting, rank)
    except Exception as error:
        if has_ended(meeting):  # the leader has closed its connections, which is how every run ends
            _end(0)
        traceback.print_exc()
        with suppress(OSError), (meeting / FAILURE).open("x", encoding="utf-8") as file:
            file.write(f"Process {rank + 1} failed. {type(error).__name__}: {error}")
        _end(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
