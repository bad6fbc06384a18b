"""What a run is doing now."""

from typing import Literal

from pydantic import BaseModel

State = Literal["queued", "running", "stopped", "interrupted", "failed", "finished"]
Phase = Literal["starting", "downloading", "loading", "warm_start", "timing", "sampling", "grpo", "evaluating"]
ACTIVE: tuple[State, ...] = ("queued", "running")
RESUMABLE: tuple[State, ...] = ("stopped", "interrupted", "failed")
PHASE_NAMES: dict[Phase, str] = {
    "starting": "Starting",
    "downloading": "Downloading the model",
    "loading": "Loading the task and the model",
    "warm_start": "Warm start",
    "timing": "Timing the evaluation",
    "sampling": "Sampling groups",
    "grpo": "GRPO",
    "evaluating": "Evaluating",
}


class Failure(BaseModel):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class Progress(BaseModel):
    phase: Phase = "starting"
    done: int = 0  # bytes while downloading, policies while evaluating, otherwise steps
    total: int = 0
    seconds_left: float | None = None  # in this phase
    seconds_each: float | None = None
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None

    @property
    def share(self) -> float:
        return min(1, self.done / self.total) if self.total else 0


class Status(BaseModel):
    state: State = "queued"
    name: str = ""  # the person's, beside the id
    queued_at: float
    attempt: int = 0  # workers started so far
    seconds_spent: float = 0.0  # by them all
    progress: Progress = Progress()
    setup: dict[str, str] = {}  # what the worker chose: device, precision, fast or plain path
    notes: list[str] = []  # about the task: rows left out, checks passed
    failure: Failure | None = None
