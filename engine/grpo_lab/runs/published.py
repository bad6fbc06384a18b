"""The runs that a Space's visitors may see."""

from contextlib import suppress

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore

MARKER = "published.txt"


def is_published(run: Run) -> bool:
    try:
        return (run.folder / MARKER).read_text(encoding="utf-8").strip() == "yes"
    except FileNotFoundError:
        return False


def set_published(run: Run, published: bool) -> None:
    """Rewritten and never deleted, so that a backup cannot bring an old yes back."""
    write_text(run.folder / MARKER, "yes\n" if published else "no\n")


class PublishedRuns(RunStore):
    """A view of a store in which the other runs do not exist."""

    def runs(self) -> list[Run]:
        return [run for run in super().runs() if is_published(run)]

    def get(self, run_id: str) -> Run:
        if (run := self.find(run_id)) is None:
            raise InputError("That run is not published.")
        return run

    def find(self, run_id: str) -> Run | None:
        with suppress(InputError):  # which would name the store's folder
            run = super().get(run_id)
            return run if is_published(run) else None
        return None
