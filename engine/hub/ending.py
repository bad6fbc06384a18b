"""What a Space does when its queue ends. It is kept among the runs and backed up, so it outlasts a restart."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from engine.runs.files import write_text
from engine.runs.store import RunStore

ENDING_FILE = "when_the_queue_ends.json"
Push = Literal["nothing", "adapter", "merged"]


class Ending(BaseModel, validate_assignment=True):
    push: Push = "nothing"
    pause: bool = False
    runs: list[str] = []  # that have had their turn since the queue last ended, the latest last
    outcome: list[str] = []  # of the last time

    @property
    def is_wanted(self) -> bool:
        return self.pause or self.push != "nothing"


def read_ending(store: RunStore) -> Ending:
    file = store.folder / ENDING_FILE
    return Ending.model_validate_json(file.read_bytes()) if file.exists() else Ending()


@contextmanager
def editing_ending(store: RunStore) -> Iterator[Ending]:
    with FileLock(store.home / "ending.lock"):
        ending = read_ending(store)
        yield ending
        write_text(store.folder / ENDING_FILE, ending.model_dump_json(indent=2))


def note_turn(store: RunStore, run_id: str) -> None:
    if (ending := read_ending(store)).is_wanted and ending.runs[-1:] != [run_id]:
        with editing_ending(store) as ending:
            ending.runs = [*(each for each in ending.runs if each != run_id), run_id]
