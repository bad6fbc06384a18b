"""A run's curves for its model card and report: without names from private data, and drawn as pictures."""

import json
import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from grpo_lab.core.files import read_records
from grpo_lab.hub.example_prompt import OWN_TASKS
from grpo_lab.process.user_code.modules import with_local_imports
from grpo_lab.process.user_code.named_files import string_literals
from grpo_lab.runs.curves import Chart, charts_of
from grpo_lab.runs.run import Run

COLUMNS = 3
BY_TASK = ("Reward by task", "Tokens by task")
PRIVATE_METRICS = ("completions/commonest_hash",)  # a short reply can be found from its hash


class PublicCurves:
    """Metrics and charts as they may be published: a curve that is named after a cell gets a number instead."""

    def __init__(self, run: Run) -> None:
        self.run, env = run, run.config.env
        path = getattr(env, "path", None)
        self.is_own_task = env.name in OWN_TASKS
        self.has_own_data = self.is_own_task or bool(path)
        self.typed = {"", *BY_TASK, *(run.config.sampling.by_task or {})}  # names that the person wrote
        if path and path.endswith(".py"):
            for module in with_local_imports(Path(path)):
                for text in string_literals(module):
                    self.typed.update([text, *text.split("/", 1)])
        self.numbers: dict[str, dict[str, int]] = {}

    def write_metrics(self, target: Path) -> None:
        with target.open("w", encoding="utf-8") as file:
            for record, _ in read_records(self.run.metrics_log()):
                public = {self._column(key): value for key, value in record.items() if key not in PRIVATE_METRICS}
                file.write(json.dumps(public) + "\n")

    def charts(self) -> list[Chart]:
        return [self._chart(chart) if chart.key.startswith("own-") else chart for chart in charts_of(self.run)]

    def _column(self, key: str) -> str:
        if not key.startswith("curves/"):
            return key
        title, slash, name = key.removeprefix("curves/").partition("/")
        return f"curves/{self._title(title)}{slash}{self._name(title, name)}"

    def _chart(self, chart: Chart) -> Chart:
        curves = [curve._replace(name=self._name(chart.title, curve.name)) for curve in chart.curves]
        return chart._replace(key="own", title=self._title(chart.title), curves=curves)

    def _title(self, title: str) -> str:
        return self._numbered("Chart", title) if self.is_own_task else title

    def _name(self, title: str, name: str) -> str:
        if title in BY_TASK:
            return self._numbered("task", name) if self.has_own_data else name
        return self._numbered("curve", name) if self.is_own_task else name

    def _numbered(self, kind: str, name: str) -> str:
        if name in self.typed:
            return name
        numbers = self.numbers.setdefault(kind, {})
        return f"{kind} {numbers.setdefault(name, len(numbers) + 1)}"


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
