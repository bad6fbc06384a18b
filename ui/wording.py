"""A run's progress in words, for the terminal and the page alike."""

from engine.runs.status import PHASE_NAMES, Progress


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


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
    return "passes" if progress.phase == "evaluating" else "steps"
