"""Choosing a run's settings from its data, this machine and a short look at the model. It only fills in settings."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import validate_config
from grpo_lab.core.hardware import find_gpu
from grpo_lab.diagnosis.planner.draft import Draft, PlanLine
from grpo_lab.diagnosis.planner.look import Look, look_at
from grpo_lab.diagnosis.planner.method import plan_method
from grpo_lab.diagnosis.planner.task import plan_task
from grpo_lab.runs.status import Progress, duration
from grpo_lab.runs.store import RunStore

__all__ = ["Plan", "PlanLine", "make_plan"]
INDENT = 13


class Plan(NamedTuple):
    config: RunConfig
    chosen: dict[str, object]  # by the planner, by dotted key
    lines: list[PlanLine]
    projected_seconds: float | None  # None if the model has not been looked at
    is_final: bool

    def __str__(self) -> str:
        lines = [f"{line.topic + ':':{INDENT}}{line.choice}\n{'':{INDENT}}{line.reason}" for line in self.lines]
        if self.projected_seconds is not None:
            lines.append(f"{'Projected:':{INDENT}}{duration(self.projected_seconds)}")
        return "\n".join(lines)


def make_plan(store: RunStore, given: Mapping[str, object]) -> Iterator[Progress | Plan]:
    """A first plan from the data alone, progress, then the final plan. `given` is never overridden."""
    task = Draft(given)
    facts = plan_task(task, store)

    def planned(look: Look | None, is_final: bool) -> Plan:
        draft = task.copy()
        seconds = plan_method(draft, facts, look)
        return Plan(store.with_runs_adapter(draft.config()), draft.chosen, draft.lines, seconds, is_final)

    first = planned(None, is_final=False)
    checked = validate_config(first.config)
    is_quiet = not store.queue()
    if not is_quiet and checked.device != "cpu" and find_gpu():  # a run has first call on the GPU's memory
        yield first._replace(is_final=True)
        return
    yield first
    look = yield from look_at(checked, is_quiet)
    yield planned(look, is_final=True)
