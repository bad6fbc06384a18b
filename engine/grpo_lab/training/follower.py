"""A run's process other than the worker: it samples and trains on what the leader sends, and writes nothing."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path

from grpo_lab.core.importing import importing
from grpo_lab.distributed.rendezvous import FAILURE, has_ended, read_topology
from grpo_lab.process.children import exit_now, watch_parent
from grpo_lab.runs.run import Run


def _follow(rendezvous: Path, rank: int) -> None:
    with importing("torch"):
        from grpo_lab.distributed.launch import joined  # these take seconds, so the parent is watched first
        from grpo_lab.training.pipeline import follow_run

    with joined(rendezvous, read_topology(rendezvous), rank) as process_group:
        follow_run(Run(rendezvous.parent), process_group)


def main(rendezvous: Path, rank: int) -> None:
    watch_parent()
    try:
        _follow(rendezvous, rank)
    except Exception as error:
        if has_ended(rendezvous):  # the leader has closed its connections, which is how every run ends
            exit_now(0)
        traceback.print_exc()
        with suppress(OSError), (rendezvous / FAILURE).open("x", encoding="utf-8") as file:
            file.write(f"Process {rank + 1} failed. {type(error).__name__}: {error}")
        exit_now(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
