"""Curves in, Plotly figures out, and the component that draws them."""

import json
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
import plotly
import plotly.graph_objects as go

from grpo_lab.runs.curves import Chart

PLOTLY_JS = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"
INK = "#8b8f98"  # legible on light and dark
GRID = "rgba(139, 143, 152, 0.2)"
HELP = {
    "reward": "What GRPO raises. Dots are steps; the line is their average.",
    "validation": "On problems that training never sees.",
    "weighted": "The parts that add up to the total.",
    "share": "Which layer decides the better replies within a group.",
    "raw": "Each layer on its own scale.",
    "entropy": "How varied the replies are. Near 0, they are all alike.",
    "kl": "How far the model has moved.",
    "frac_reward_zero_std": "A prompt whose replies all tie teaches nothing.",
    "groups/resampled": "Drawn in place of groups with no signal.",
    "completions/clipped_ratio": "Replies cut off at the length limit.",
    "grad_norm": "The size of each update, before clipping.",
    "warm_start": "Supervised tuning on demonstrations. Lower is better.",
    "warm_start_validation": "On problems that training never sees. Lower is better.",
}


def figure(chart: Chart, source: str, name_curves: bool) -> go.Figure:
    """`source` names the run or runs. Plotly reads some HTML in its texts, so they are escaped."""
    traces = []
    for curve in chart.curves:
        shared = {"x": curve.steps, "name": escape(curve.name, quote=False), "legendgroup": curve.name}
        if curve.smooth is None:
            line = {"color": curve.colour, "width": 2}
            traces.append(go.Scatter(**shared, y=curve.raw, mode="lines+markers", line=line, hovertemplate="%{y:.3g}"))
            continue
        traces += [
            go.Scatter(
                **shared,
                y=curve.raw,
                mode="markers",
                marker={"color": curve.colour, "size": 4, "opacity": 0.3},
                showlegend=False,
                hoverinfo="skip",
            ),
            go.Scatter(
                **shared,
                y=curve.smooth,
                customdata=curve.raw,
                mode="lines",
                line={"color": curve.colour, "width": 2},
                hovertemplate="%{y:.3g} (this step %{customdata:.3g})",
            ),
        ]
    axis = {"gridcolor": GRID, "zerolinecolor": GRID, "automargin": True}
    layout = {
        "template": "none",
        "font": {"color": INK, "family": "system-ui, sans-serif", "size": 12},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": 40, "r": 12, "t": 8, "b": 36},
        "xaxis": axis | {"title": {"text": chart.x_title, "standoff": 4}},
        "yaxis": axis,
        "showlegend": len(chart.curves) > 1 or name_curves,
        "meta": {"title": escape(chart.title, quote=False), "source": escape(source, quote=False)},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "tracegroupgap": 0,
            "font": {"size": 11},
        },
        "shapes": [_mark(step, label if chart.key == "reward" else "") for step, label in chart.marks],
        "hovermode": "x unified",
        "hoverlabel": {"bgcolor": "#1f2937", "font": {"color": "#f3f4f6"}},
        "uirevision": source,  # zoom and hidden traces last as long as this does
    }
    return go.Figure(traces, layout)


def _mark(step: float, label: str) -> dict[str, Any]:
    text = {"text": escape(label, quote=False), "textposition": "start", "xanchor": "left", "yanchor": "top"}
    return {
        **{"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1},
        "line": {"color": INK, "width": 1, "dash": "dot"},
        "label": text | {"font": {"size": 10}},
    }


def charts_value(charts: list[Chart], source: str, name_curves: bool = False) -> str:
    drawn = [
        {"key": each.key, "title": each.title, "help": HELP.get(each.key, "")}
        | json.loads(figure(each, source, name_curves).to_json())
        for each in charts
    ]
    return json.dumps(drawn)


def charts_component(elem_id: str) -> gr.HTML:
    """Updates each plot in place. gr.Plot would rebuild it, losing the zoom and leaking styles."""
    gr.set_static_paths([PLOTLY_JS])
    return gr.HTML(
        "[]",
        html_template='<div class="charts-host"></div>',
        js_on_load=(Path(__file__).parent / "static" / "charts.js").read_text(encoding="utf-8"),
        head=f'<script src="gradio_api/file={quote(PLOTLY_JS.as_posix())}"></script>',
        apply_default_css=False,
        elem_id=elem_id,
    )
