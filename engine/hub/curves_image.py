"""A run's curves as one picture, for the model card."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from engine.runs.curves import Chart

COLUMNS = 3


def save_curves(charts: list[Chart], path: Path) -> None:
    rows = math.ceil(len(charts) / COLUMNS)
    figure = Figure(figsize=(4 * COLUMNS, 2.7 * rows), layout="constrained")
    for number, chart in enumerate(charts, start=1):
        axes = figure.add_subplot(rows, COLUMNS, number, title=chart.title, xlabel=chart.x_title)
        axes.spines[["top", "right"]].set_visible(False)
        for curve in chart.curves:
            axes.plot(curve.steps, curve.raw, ".", color=curve.colour, alpha=0.25, markersize=3)
            axes.plot(curve.steps, curve.smooth, color=curve.colour, label=curve.name)
        if len(chart.curves) > 1:
            axes.legend(fontsize=7)
    figure.savefig(path, dpi=100)
