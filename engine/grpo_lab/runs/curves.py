"""Which curves a run has, smoothed and thinned for drawing. The page, the report and the card all draw these."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grpo_lab.core.files import read_records
from grpo_lab.runs.log_tail import Columns, read_columns
from grpo_lab.runs.run import Run

MAX_POINTS = 600
SMOOTHED_POINTS = 25
WARM_START_STEP = "Warm-start step"
TRAINED_COLOUR = "#6366f1"
START_COLOUR = "#ca9a04"
HELD_OUT_COLOUR = "#d946ef"
LAYER_COLOURS = (
    "#22a06b",
    "#c084fc",
    "#f97316",
    "#0ea5e9",
    "#dc2626",
    "#84cc16",
    "#f9a8d4",
    "#0e7490",
    "#92571c",
    "#facc15",
)
PLAIN_CHARTS = {
    "entropy": "Entropy (nats a token)",
    "kl": "KL from the start",
    "frac_reward_zero_std": "Share of groups with no signal",
    "groups/resampled": "Replacement prompts tried",
    "completions/mean_length": "Completion length (tokens)",
    "completions/clipped_ratio": "Share truncated",
    "episodes/mean_turns": "Turns an episode",
    "episodes/outgrew_context": "Episodes that outgrew the context",
    "grad_norm": "Gradient norm",
    "loss": "Loss (near 0 is normal in GRPO)",
}


class Curve(NamedTuple):
    name: str
    colour: str
    steps: list[float]
    raw: list[float]
    smooth: list[float] | None  # None for held-out checks, which are drawn as they are


class Chart(NamedTuple):
    key: str
    title: str
    curves: list[Curve]
    x_title: str = "GRPO step"
    marks: Sequence[tuple[float, str]] = ()  # where a stage begins or the difficulty rises


def layer_colours(layers: list[str]) -> dict[str, str]:
    return {name: LAYER_COLOURS[index % len(LAYER_COLOURS)] for index, name in enumerate(layers)}


def charts_of(run: Run) -> list[Chart]:
    """Reward first: it is what GRPO optimises, and the loss says little."""
    log = read_columns(run.metrics_log())
    charts = _grpo_charts(run, log) if log.rows else []
    warm = _warm_start_loss(run, "training", START_COLOUR)
    if warm:
        checks = _checks(run.warm_start_validation_log, "loss", "validation")
        charts.append(Chart("warm_start", "Warm-start loss", [*warm, *checks], WARM_START_STEP))
    return charts


def overlaid_charts(runs: Mapping[str, Run]) -> list[Chart]:
    """A chart for each measure, with a curve for each run, by its label."""
    colours = layer_colours(list(runs))
    layers = dict.fromkeys(name for run in runs.values() for name in run.config.weights)
    titles = {"reward": "Training reward"} | {f"rewards/{name}/mean": f"{name}, raw" for name in layers} | PLAIN_CHARTS
    logs = {label: read_columns(run.metrics_log()) for label, run in runs.items()}
    charts = []
    for key, title in titles.items():
        curves = [_curve(log, key, label, colours[label]) for label, log in logs.items() if log.has(key)]
        charts.append(Chart(key, title, curves))
    held_out, warm, warm_held_out = [], [], []
    for label, run in runs.items():
        held_out += _checks(run.validation_log, "reward", label, colours[label])
        warm += _warm_start_loss(run, label, colours[label])
        warm_held_out += _checks(run.warm_start_validation_log, "loss", label, colours[label])
    charts.insert(1, Chart("validation", "Validation reward", held_out))
    charts.append(Chart("warm_start_validation", "Warm-start validation loss", warm_held_out, WARM_START_STEP))
    charts.append(Chart("warm_start", "Warm-start loss", warm, WARM_START_STEP))
    return [chart for chart in charts if chart.curves]


def _grpo_charts(run: Run, log: Columns) -> list[Chart]:
    weights = run.config.weights
    colours = layer_colours(list(weights))

    def by_layer(measure: str, weighted: bool = False) -> list[Curve]:
        curves = []
        for name, weight in weights.items():
            key = f"rewards/{name}/{measure}"
            if log.has(key):
                curves.append(_curve(log, key, name, colours[name], weight if weighted else 1.0))
        return curves

    checks = _checks(run.validation_log, "reward", "validation")
    missing = [curve for curve in by_layer("missing") if log.mean(f"rewards/{curve.name}/missing")]
    charts = [
        Chart("reward", "Total reward", [_curve(log, "reward", "training"), *checks]),
        Chart("weighted", "Reward layers, weighted", by_layer("weighted") or by_layer("mean", weighted=True)),
        Chart("share", "Who steers: share of the advantage", by_layer("advantage_share")),
        Chart("raw", "Reward layers, raw", by_layer("mean")),
        *_own_charts(log),
        Chart("missing", f"Replies with no score: {', '.join(curve.name for curve in missing)}", missing),
        *(Chart(key, title, [_curve(log, key, key)]) for key, title in PLAIN_CHARTS.items() if log.has(key)),
    ]
    marks = _marks(run)
    return [chart._replace(marks=marks) for chart in charts if chart.curves]


def _own_charts(log: Columns) -> list[Chart]:
    """The environment's and the tasks', from the columns called curves/TITLE/NAME."""
    names: dict[str, list[str]] = {}
    for column in sorted(log.columns):
        if column.startswith("curves/"):
            title, _, name = column.removeprefix("curves/").partition("/")
            names.setdefault(title, []).append(name)
    colours = layer_colours(list(dict.fromkeys(name for own in names.values() for name in own)))
    charts = []
    for title, own in names.items():
        curves = [_curve(log, f"curves/{title}/{name}", name, colours[name]) for name in own]
        charts.append(Chart("own-" + re.sub(r"\W+", "-", title.lower()), title, curves))
    return charts


def _marks(run: Run) -> list[tuple[float, str]]:
    """Each lies between two steps. A rise in difficulty at a stage's end shares the next stage's."""
    marks: dict[float, str] = {}
    for record, _ in read_records(run.curriculum_log):
        stage = "" if record["raised"] or not run.config.stages else record["name"] or f"stage {record['stage']}"
        level = f"level {record['difficulty']}" if record["difficulty"] else ""
        marks[record["step"] + (0.5 if record["raised"] else -0.5)] = ", ".join(filter(None, [stage, level]))
    return list(marks.items())


def _warm_start_loss(run: Run, name: str, colour: str) -> list[Curve]:
    log = read_columns(run.metrics_log("warm_start"))
    return [_curve(log, "loss", name, colour)] if log.rows else []


def _checks(validation_log: Path, column: str, name: str, colour: str = HELD_OUT_COLOUR) -> list[Curve]:
    log = read_columns(validation_log)
    return [_curve(log, column, name, colour)._replace(smooth=None)] if log.rows else []


def _curve(log: Columns, column: str, name: str, colour: str = TRAINED_COLOUR, scale: float = 1.0) -> Curve:
    stride = math.ceil(log.rows / MAX_POINTS)
    kept = np.arange((log.rows - 1) % stride, log.rows, stride)  # ends on the newest step
    reach = max(1, min(log.rows // 8, SMOOTHED_POINTS * stride) // 2)
    raw, smooth = log.values(column)[kept] * scale, log.means(column, kept - reach, kept + reach + 1) * scale
    return Curve(name, colour, log.values("step")[kept].tolist(), raw.tolist(), smooth.tolist())
