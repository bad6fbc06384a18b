"""The Space that this process runs on, as its environment describes it."""

import os
from dataclasses import dataclass

from engine.errors import InputError

BACKUP_SECONDS = 120
ZERO_GPU = (
    "ZeroGPU cannot train: it lends a GPU for one short call at a time, and a run needs one in the background for "
    "minutes or hours. Choose dedicated hardware, such as t4-small or a10g-small, or the free cpu-basic for the CPU "
    "presets."
)


@dataclass(frozen=True)
class Space:
    id: str
    backup_repo: str | None
    backup_seconds: int = BACKUP_SECONDS


def this_space() -> Space | None:
    if not (space_id := os.environ.get("SPACE_ID")):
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
