"""The curriculum's stages as a table: a row for each, and a column for each thing that a stage can change."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from grpo_lab.config.sections import Stage
from grpo_lab.core.errors import ConfigError

COLUMNS = list(Stage.model_fields)
SPARE_ROWS = 3
HELP = (
    "A row is a stage, and a cell’s menu adds one. An empty cell keeps the run’s own setting, or the difficulty "
    "reached. Write layer weights as format=1, success=0. If GRPO steps is not their sum, the stages are stretched."
)


class StageTable:
    def __init__(self, stages: list[dict[str, Any]], fold: gr.Accordion) -> None:
        self.fold = fold
        gr.HTML(f'<p class="muted">{HELP}</p>')
        self.table = gr.Dataframe(
            _rows(stages),
            headers=[str(Stage.model_fields[name].title) for name in COLUMNS],
            datatype="str",
            type="array",
            column_count=len(COLUMNS),
            column_widths=[
                {"rewards": "220px", "steps": "70px", "temperature": "125px"}.get(name, "110px") for name in COLUMNS
            ],
            wrap=True,
            interactive=True,
            show_label=False,
            elem_id="stages",
        )

    def keep_in_step(self, first: gr.Number, max_steps: gr.Textbox, quiet: Mapping[str, Any]) -> None:
        """Editing the stages sets the run's length to their sum."""

        def total(rows: list[list[Any]], start: float | None) -> Any:
            lengths = [stage.get("steps", "") for stage in _stages(rows)][max(0, int(start or 1) - 1) :]
            return str(sum(map(int, lengths))) if lengths and all(map(str.isdecimal, lengths)) else gr.skip()

        gr.on(
            [self.table.input, first.input], total, [self.table, first], max_steps, trigger_mode="always_last", **quiet
        )

    def filled_with(self, stages: list[dict[str, Any]]) -> dict[Any, Any]:
        return {self.table: _rows(stages)}

    def read(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        stages = enumerate(_stages(values[self.table]), start=1)
        return {"stages": [stage | {"rewards": _weights(stage.get("rewards", ""), number)} for number, stage in stages]}


def _rows(stages: list[dict[str, Any]]) -> list[list[str]]:
    def cell(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name}={weight:g}" for name, weight in value.items())
        return "" if value is None else str(value)

    rows = []
    for stage in stages + [{}] * SPARE_ROWS:
        rows.append([cell(stage.get(name)) for name in COLUMNS])
    return rows


def _stages(rows: list[list[Any]]) -> list[dict[str, str]]:
    stages = []
    for row in rows:
        cells = ["" if cell is None else str(cell).strip() for cell in row]
        if any(cells):
            stages.append({name: cell for name, cell in zip(COLUMNS, cells, strict=False) if cell})
    return stages


def _weights(text: str, number: int) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise ConfigError({f"stages.{number}.rewards": "write them as layer=weight, with commas between"})
    return {name.strip(): weight.strip() for name, _, weight in pairs}
