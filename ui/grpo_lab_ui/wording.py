"""A run's progress and its preflight in words, for the terminal and the page alike."""

from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.runs.status import duration


def preflight_facts(report: Preflight) -> list[list[str]]:
    """A label and a value on each row."""
    step = "One step" if report.steps else "One supervised step"
    return [
        *_replies(report),
        ["Prompt tokens", f"{report.prompt_tokens_mean:.0f} on average, {report.prompt_tokens_max} at most"],
        ["Reply tokens", f"{report.completion_tokens_mean:.0f} on average"],
        ["Gradient norm", "infinite" if report.grad_norm is None else f"{report.grad_norm:.3g}"],
        ["Peak memory", f"{report.peak_memory_bytes / 2**30:.1f} of {report.memory_total_bytes / 2**30:.0f} GB"],
        [step, f"{report.step_seconds:.2f} s ({', '.join(report.setup.values())})"],
        ["Projected time", _projection(report)],
    ]


def _replies(report: Preflight) -> list[list[str]]:
    cut_off = ["Replies cut off", f"{report.truncated_share:.0%}"]
    if report.of_demonstrations:
        return [["Scored", f"{report.groups} demonstrations"], cut_off]
    early = ", before the warm start, which will change the replies" if report.before_warm_start else ""
    return [
        ["Sampled", f"{report.groups} groups of {report.samples}{early}"],
        ["Groups with no signal", f"{report.no_signal_share:.0%}"],
        ["Replies parsed", f"{report.parsed_share:.0%}"],
        cut_off,
    ]


def _projection(report: Preflight) -> str:
    counts = {"supervised": report.warm_start_steps, "GRPO": report.steps}
    steps = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "no"
    text = f"{duration(report.projected_seconds)} for the whole run, with {steps} steps"
    return f"At most {text}. It ends sooner if validation stops improving." if report.may_end_sooner else text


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
    if not report.steps:  # without GRPO, differences within a group do not matter
        mean = "Mean of the demonstrations" if report.of_demonstrations else "Mean"
        return [["Layer", "Weight", mean], *(row[:3] for row in rows)]
    return [["Layer", "Weight", "Mean", "Spread within groups", "Share of the advantage"], *rows]
