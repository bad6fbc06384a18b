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
PLACES = ("both", "reply", "prompt")


class Filter(NamedTuple):
    score: str = "total"  # or advantage, or a layer: what `low` and `high` bound
    low: float = -math.inf
    high: float = math.inf
    text: str = ""  # in any case
    within: str = "both"  # one of PLACES, where the text is looked for. An episode's observations count as prompt.

    def check(self, run: Run) -> None:
        known = [*WHOLE_SCORES, *run.config.weights]
        if self.score not in known:
            raise InputError(f"This run has no layer {self.score!r}. {suggest(self.score, known)}")
        if not self.low <= self.high:
            raise InputError(f"No score is at least {self.low:g} and at most {self.high:g}.")
        if self.within not in PLACES:
            raise InputError(f"Text cannot be looked for in {self.within!r}. {suggest(self.within, PLACES)}")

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
        texts = []
        if self.within != "prompt":
            texts += [turn["text"] for turn in rollout["replies"]]
        if self.within != "reply":
            texts += [group["prompt"], *(turn.get("observation", "") for turn in rollout["replies"])]
        in_range = unbounded or (score is not None and self.low <= score <= self.high)
        return in_range and any(self.text.casefold() in text.casefold() for text in texts)


def step_rollouts(run: Run, step: int | None = None) -> Record | None:
    """That step's groups, or the newest step's; None before the first."""
    offsets = read_columns(run.metrics_log()).values("rollouts_offset")
    if step is not None and not 1 <= step <= len(offsets):
        done = f"its GRPO steps are 1 to {len(offsets):,}" if len(offsets) else "it has taken no GRPO step"
        raise InputError(f"Run {run.id} has no step {step}: {done}.")
    if not len(offsets):
        return None
    records = read_records(run.rollouts_log, int(offsets[(step or 0) - 1]))
    return next((record for record, _ in records), None)


def weights_at(run: Run, step: int) -> dict[str, float]:
    """The layers' weights in that step's totals, which stages and schedules move away from the config's."""
    config, log = run.config, read_columns(run.metrics_log())
    weights = config.weights
    stage = log.values("stage")[step - 1]
    if not math.isnan(stage):
        weights |= config.stages[int(stage) - 1].rewards
    weights = config.train.scheduled(weights, min(1, (step - 1) / (config.train.max_steps or log.rows)))
    for name in config.train.reward_schedules or {}:
        # A time budget moves the schedule's end, so the log knows better wherever the weight can be read from it.
        mean, weighted = (float(log.values(f"rewards/{name}/{measure}")[step - 1]) for measure in ("mean", "weighted"))
        if mean and math.isfinite(weighted):
            weights[name] = weighted / mean
    return weights


def matching_rollouts(run: Run, step: int | None, wanted: Filter) -> Iterator[Record]:
    """A flat record for each rollout, of one step or, if it is None, of all."""
    wanted.check(run)
    records = (record for record, _ in read_records(run.rollouts_log)) if step is None else [step_rollouts(run, step)]
    for record in filter(None, records):
        for group in wanted.apply(record["groups"]):
            shared = {"step": record["step"]} | {key: value for key, value in group.items() if key != "rollouts"}
            yield from (shared | rollout for rollout in group["rollouts"])
