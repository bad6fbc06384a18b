"""How the Space's caretaker is doing, in a file that the page reads."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from engine.runs.files import write_text
from engine.runs.store import RunStore

Concern = Literal["backup", "resume", "awake", "ending"]


class SpaceStatus(BaseModel, frozen=True):
    activity: str = ""
    backed_up_at: float | None = None  # the backup has everything from before this
    problems: dict[Concern, str] = {}


def read_status(store: RunStore) -> SpaceStatus:
    file = store.home / "space.json"
    return SpaceStatus.model_validate_json(file.read_bytes()) if file.exists() else SpaceStatus()


def save_status(store: RunStore, status: SpaceStatus) -> None:
    write_text(store.home / "space.json", status.model_dump_json(indent=2))


def backup_request(store: RunStore) -> Path:
    """Touch it for a backup now."""
    return store.home / "back-up-now"
