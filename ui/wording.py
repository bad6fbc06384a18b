"""A run's progress and its preflight in words, for the terminal and the page alike."""

from engine.diagnosis.preflight import Preflight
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
    return {"evaluating": "passes", "sampling": "batches"}.get(progress.phase, "steps")


def preflight_facts(report: Preflight) -> list[list[str]]:
    """A label and a value on each row."""
    sampled = f"{report.groups} groups of {report.samples}"
    early = report.before_warm_start
    return [
        ["Sampled", sampled + (", before the warm start, which will change the replies" if early else "")],
        ["Groups with no signal", f"{report.no_signal_share:.0%}"],
        ["Replies parsed", f"{report.parsed_share:.0%}"],
        ["Replies cut off", f"{report.truncated_share:.0%}"],
        ["Prompt tokens", f"{report.prompt_tokens_mean:.0f} on average, {report.prompt_tokens_max} at most"],
        ["Reply tokens", f"{report.completion_tokens_mean:.0f} on average"],
        ["Gradient norm", "infinite" if report.grad_norm is None else f"{report.grad_norm:.3g}"],
        ["Peak memory", f"{report.peak_memory_bytes / 2**30:.1f} of {report.memory_total_bytes / 2**30:.0f} GB"],
        ["One step", f"{report.step_seconds:.2f} s ({', '.join(report.setup.values())})"],
        ["Projected time", f"{duration(report.projected_seconds)} for the whole run, with {report.steps:,} GRPO steps"],
    ]


def preflight_layers(report: Preflight) -> list[list[str]]:
    rows = [
        [
            name,
            f"{layer.weight:g}",
            "–" if layer.mean is None else f"{layer.mean:z.3f}",
            f"{layer.group_std:.3f}" if layer.group_std else "none",
            f"{layer.advantage_share or 0:z.0%}"
            + (" (pulls against)" if (layer.advantage_share or 0) < -0.005 else ""),
        ]
        for name, layer in report.layers.items()
    ]
    return [["Layer", "Weight", "Mean", "Spread within groups", "Share of the advantage"], *rows]
