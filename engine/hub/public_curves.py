"""A run's metrics and charts as they may be published: a curve that is named after a cell gets a number instead."""

import json
from pathlib import Path

from engine.hub.example_prompt import OWN_TASKS
from engine.named_files import string_literals
from engine.runs.curves import Chart, charts_of
from engine.runs.files import read_records
from engine.runs.run import Run
from engine.user_code import with_local_imports

BY_TASK = ("Reward by task", "Tokens by task")
PRIVATE_METRICS = ("completions/commonest_hash",)  # a short reply can be found from its hash


class PublicCurves:
    def __init__(self, run: Run) -> None:
        self.run, env = run, run.config.env
        path = getattr(env, "path", None)
        self.is_own_task = env.name in OWN_TASKS
        self.has_own_data = self.is_own_task or bool(path)
        self.typed = {"", *BY_TASK, *(run.config.sampling.by_task or {})}  # names that the person wrote
        for module in with_local_imports(Path(path)) if path and path.endswith(".py") else []:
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
