"""Which curves a run has, smoothed and thinned for drawing. Monitor and the model card both draw these."""

import math
from typing import NamedTuple

import pandas as pd

from engine.runs.log_tail import read_columns
from engine.runs.run import Run

MAX_POINTS = 600
PLAIN_COLOUR = "#6366f1"
LAYER_COLOURS = ("#22a06b", "#c084fc", "#f97316", "#0ea5e9", "#8b8f98", "#e11d74", "#ca9a04", "#14b8a6")
PLAIN_CHARTS = {
    "entropy": "Entropy (nats a token)",
    "kl": "KL from the start",
    "frac_reward_zero_std": "Share of groups with no signal",
    "completions/mean_length": "Completion length (tokens)",
    "completions/clipped_ratio": "Share truncated",
    "grad_norm": "Gradient norm",
    "loss": "Loss (near 0 is normal in GRPO)",
}


class Curve(NamedTuple):
    name: str
    colour: str
    steps: list[float]
    raw: list[float]
    smooth: list[float]


class Chart(NamedTuple):
    key: str
    title: str
    curves: list[Curve]
    x_title: str = "GRPO step"


def layer_colours(layers: list[str]) -> dict[str, str]:
    return {name: LAYER_COLOURS[index % len(LAYER_COLOURS)] for index, name in enumerate(layers)}


def charts_of(run: Run) -> list[Chart]:
    """Reward first: it is what GRPO optimises, and the loss says little."""
    charts = []
    log = read_columns(run.metrics_log())
    if len(log):
        weights = run.config.weights
        colours = layer_colours(list(weights))
        raw = [_curve(log, f"rewards/{name}/mean", name, colours[name]) for name in weights]
        weighted = [_curve(log, f"rewards/{name}/mean", name, colours[name], weights[name]) for name in weights]
        charts += [
            Chart("reward", "Total reward", [_curve(log, "reward", "reward")]),
            Chart("weighted", "Reward layers, weighted", weighted),
            Chart("raw", "Reward layers, raw", raw),
            *(Chart(key, title, [_curve(log, key, key)]) for key, title in PLAIN_CHARTS.items() if key in log),
        ]
        gaps = {name: f"rewards/{name}/missing" for name in weights}
        missing = [_curve(log, key, name, colours[name]) for name, key in gaps.items() if key in log and log[key].any()]
        if missing:
            charts.insert(3, Chart("missing", f"Replies with no score: {', '.join(c.name for c in missing)}", missing))
    warm = read_columns(run.metrics_log("warm_start"))
    if len(warm):
        charts.append(Chart("warm_start", "Warm-start loss", [_curve(warm, "loss", "loss")], "Warm-start step"))
    return charts


def _curve(log: pd.DataFrame, column: str, name: str, colour: str = PLAIN_COLOUR, scale: float = 1.0) -> Curve:
    values = log[column] * scale
    smooth = values.rolling(max(3, len(log) // 8), min_periods=1, center=True).mean()
    stride = math.ceil(len(log) / MAX_POINTS)
    kept = slice((len(log) - 1) % stride, None, stride)  # ends on the newest step
    return Curve(name, colour, *(series.iloc[kept].tolist() for series in (log["step"], values, smooth)))
