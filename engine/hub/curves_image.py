"""Charts as labelled pictures, for the model card and the report."""

import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from engine.runs.curves import Chart

COLUMNS = 3


@rc_context({"text.parse_math": False, "axes.titlesize": 10})
def save_curves(charts: list[Chart], path: Path, caption: str = "") -> None:
    columns, rows = min(COLUMNS, len(charts)), math.ceil(len(charts) / COLUMNS)
    figure = Figure(figsize=(4.4 * columns, 3 * rows), layout="constrained")
    figure.supxlabel(caption, fontsize=7, color="grey")
    for number, chart in enumerate(charts, start=1):
        axes = figure.add_subplot(rows, columns, number, title=chart.title, xlabel=chart.x_title)
        axes.spines[["top", "right"]].set_visible(False)
        for curve in chart.curves:
            if curve.smooth is None:
                axes.plot(curve.steps, curve.raw, "o-", color=curve.colour, label=curve.name, markersize=4)
                continue
            axes.plot(curve.steps, curve.raw, ".", color=curve.colour, alpha=0.25, markersize=3)
            axes.plot(curve.steps, curve.smooth, color=curve.colour, label=curve.name)
        for step, label in chart.marks:
            axes.axvline(step, color="grey", linestyle=":", linewidth=1)
            axes.text(step, 0.02, label, transform=axes.get_xaxis_transform(), rotation=90, fontsize=6, color="grey")
        if len(chart.curves) > 1:
            axes.legend(fontsize=7)
    figure.savefig(path, dpi=130)
