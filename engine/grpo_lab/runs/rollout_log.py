"""Finding groups in a run's rollouts log. A step is read alone, from the offset that its metrics hold."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import read_records
from grpo_lab.core.settings import suggest
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.run import Run

Record = dict[str, Any]
WHOLE_SCORES = ("total", "advantage")


class Filter(NamedTuple):
    score: str = "total"  # or advantage, or a layer: what `low` and `high` bound
    low: float = -math.inf
    high: float = math.inf
    text: str = ""  # in the prompt or a reply, in any case

    def check(self, run: Run) -> None:
        known = [*WHOLE_SCORES, *run.config.weights]
        if self.score not in known:
            raise InputError(f"This run has no layer {self.score!r}. {suggest(self.score, known)}")

    def apply(self, groups: list[Record]) -> list[Record]:
        """The groups that have matching rollouts, with those alone, each numbered by its place in the step."""
        kept = []
        for number, group in enumerate(groups, start=1):
            rollouts = [each for each in group["rollouts"] if self._passes(group, each)]
            if rollouts:
                kept.append(group | {"group": number, "rollouts": rollouts})
        return kept

    def _passes(self, group: Record, rollout: Record) -> bool:
        score = (rollout if self.score in WHOLE_SCORES else rollout["layers"]).get(self.score)
        unbounded = self.low == -math.inf and self.high == math.inf
        texts = [group["prompt"], *(reply["text"] for reply in rollout["replies"])]
        in_range = unbounded or (score is not None and self.low <= score <= self.high)
        return in_range and any(self.text.casefold() in text.casefold() for text in texts)


def step_rollouts(run: Run, step: int | None = None) -> Record | None:
    """That step's groups, or the newest step's; None before the first."""
    offsets = read_columns(run.metrics_log()).values("rollouts_offset")
    if step is not None and not 1 <= step <= len(offsets):
        raise InputError(f"Run {run.id} has no step {step}: it has done {len(offsets):,}.")
    if not len(offsets):
        return None
    records = read_records(run.rollouts_log, int(offsets[(step or 0) - 1]))
    return next((record for record, _ in records), None)


def matching_rollouts(run: Run, step: int | None, wanted: Filter) -> Iterator[Record]:
    """A flat record for each rollout, of one step or, if it is None, of all."""
    wanted.check(run)
    records = (record for record, _ in read_records(run.rollouts_log)) if step is None else [step_rollouts(run, step)]
    for record in filter(None, records):
        for group in wanted.apply(record["groups"]):
            shared = {"step": record["step"]} | {key: value for key, value in group.items() if key != "rollouts"}
            yield from (shared | rollout for rollout in group["rollouts"])
