"""The Space that this process is on, if any, and its supervisor's status, in a file that the page reads."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.runs.store import RunStore

BACKUP_SECONDS = 120
ZERO_GPU = (
    "ZeroGPU cannot train: it lends a GPU for one short call at a time, and a run needs one in the background for "
    "minutes or hours. Choose dedicated hardware, such as t4-small or a10g-small, or the free cpu-basic for the CPU "
    "presets."
)
Concern = Literal["backup", "resume", "awake", "ending"]


@dataclass(frozen=True)
class Space:
    id: str
    backup_repo: str | None
    backup_seconds: int = BACKUP_SECONDS


def this_space() -> Space | None:
    space_id = os.environ.get("SPACE_ID")
    if not space_id:
        return None
    repo = os.environ.get("GRPO_LAB_BACKUP", "").strip() or default_backup_repo(space_id)
    seconds = os.environ.get("GRPO_LAB_BACKUP_SECONDS", "").strip() or str(BACKUP_SECONDS)
    if not (seconds.isdecimal() and int(seconds)):
        raise InputError(f"GRPO_LAB_BACKUP_SECONDS must be a whole number above 0, not {seconds!r}.")
    return Space(space_id, None if repo.lower() == "off" else repo, int(seconds))


def default_backup_repo(space_id: str) -> str:
    return f"{space_id}-backup"


def refuse_zero_gpu() -> None:
    if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
        raise InputError(f"{ZERO_GPU} The hardware is in this Space's Settings.")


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
