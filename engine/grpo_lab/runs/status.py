"""What a run is doing now."""

from typing import Literal

from pydantic import BaseModel

from grpo_lab.core.failures import Failure

State = Literal["queued", "running", "stopped", "interrupted", "failed", "finished"]
Phase = Literal[
    "starting", "downloading", "loading", "warm_start", "timing", "sampling", "remedies", "grpo", "evaluating"
]
ACTIVE: tuple[State, ...] = ("queued", "running")
RESUMABLE: tuple[State, ...] = ("stopped", "interrupted", "failed")
PHASE_NAMES: dict[Phase, str] = {
    "starting": "Starting",
    "downloading": "Downloading the model",
    "loading": "Loading the task and the model",
    "warm_start": "Warm start",
    "timing": "Timing the evaluation",
    "sampling": "Sampling groups",
    "remedies": "Trying remedies",
    "grpo": "GRPO",
    "evaluating": "Evaluating",
}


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
    early_ends: list[str] = []  # those of the notes that say why a stage was cut short
    failure: Failure | None = None


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


def phase_and_count(progress: Progress) -> str:
    name = PHASE_NAMES[progress.phase]
    if not progress.total:
        return name
    if progress.phase == "downloading":
        return f"{name}: {progress.done / 1e6:,.0f} of {progress.total / 1e6:,.0f} MB"
    return f"{name}: {progress.done:,} of {progress.total:,} {_unit(progress)}"


def pace(progress: Progress) -> list[str]:
    """Time left, speed and memory, as far as they are known."""
    parts = []
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left in this phase")
    if progress.seconds_each and progress.phase == "downloading":
        parts.append(f"{1e-6 / progress.seconds_each:.1f} MB/s")
    elif progress.seconds_each and _unit(progress) == "steps":
        parts.append(f"{progress.seconds_each:.2f} s a step")
    if progress.memory_bytes:
        parts.append(f"{progress.memory_bytes / 2**30:.1f} GB memory")
    if progress.gpu_memory_bytes:
        parts.append(f"{progress.gpu_memory_bytes / 2**30:.1f} GB peak on the GPU")
    return parts


def _unit(progress: Progress) -> str:
    return {"evaluating": "passes", "sampling": "batches"}.get(progress.phase, "steps")
