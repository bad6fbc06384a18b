"""The curriculum's stages as rows of text: a row for each, and a cell for each thing that a stage can change."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo_lab.config.sections import Stage
from grpo_lab.core.errors import ConfigError

COLUMNS = Stage.model_fields
NEW_STAGE = {"steps": 10}


def stage_rows(stages: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """From a config's stages, or from rows, which it copies."""
    rows = []
    for stage in stages:
        rows.append({column: _cell(stage.get(column)) for column in COLUMNS})
    return rows


def stages_from_rows(rows: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    stages = []
    for number, row in enumerate(rows, start=1):
        filled = {column: cell for column, cell in row.items() if cell}
        stages.append(filled | {"rewards": _weights(row["rewards"], number)})
    return stages


def total_steps(settings: Mapping[str, Any]) -> int | None:
    """Of the stages that would run. None if a cell holds no whole number."""
    try:
        first = int(settings.get("curriculum.start_stage", 1))
        return sum(int(stage["steps"]) for stage in settings.get("stages", [])[first - 1 :])
    except (KeyError, ValueError):
        return None


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={weight}" for name, weight in value.items())
    return "" if value is None else str(value)


def _weights(text: str, number: int) -> dict[str, str]:
    weights = {}
    for part in filter(str.strip, text.split(",")):
        name, equals, weight = part.partition("=")
        if not equals:
            raise ConfigError({f"stages.{number}.rewards": "write them as layer=weight, with commas between"})
        weights[name.strip()] = weight.strip()
    return weights
