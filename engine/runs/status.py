"""What a run is doing now."""

from typing import Literal

from pydantic import BaseModel, field_validator

from engine.redaction import redact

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

    @field_validator("cause")
    @classmethod
    def _without_secrets(cls, cause: str) -> str:
        return redact(cause)

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


KILLED = Failure(
    cause="The worker was killed, the machine shut down or memory ran out.",
    remedy="Resume to continue from the last checkpoint. If it happens again, free some memory.",
)
DISK_FULL = Failure(cause="The disk is full.", remedy="Free some space and resume: saved checkpoints are whole.")
STATUS_LOST = Failure(cause="The run's status.json is damaged.", remedy="Resume to continue from the last checkpoint.")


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
