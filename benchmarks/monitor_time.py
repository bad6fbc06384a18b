"""What a look at a run costs as its logs grow: `python -m benchmarks.monitor_time`."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from engine.config_files import load_config
from engine.diagnosis.findings import findings_of
from engine.evaluation.stored import stored_evaluation
from engine.rollouts.collector import collect
from engine.rollouts.records import group_record
from engine.rollouts.scripted import scripted_actor
from engine.runs.curves import PLAIN_CHARTS, charts_of
from engine.runs.files import append_record
from engine.runs.rollout_log import step_rollouts
from engine.runs.run import Run
from engine.runs.store import RunStore
from engine.seeds import seeded
from engine.task import Task
from ui.charts import charts_value
from ui.run_views import findings_view, group_view, status_view

SIZES = (1_000, 100_000)
LOOKS = 9


class MadeUpRun:
    """The quickstart's logs, with random numbers and one real group a step."""

    def __init__(self, store: RunStore) -> None:
        self.run, self.rng, self.steps = store.create(load_config("quickstart")), seeded(0), 0
        task = Task(self.run.config)
        actor = scripted_actor(task.env.scripted_policies()["random"])
        (group,) = collect(task, [task.env.problem("train", 0)], actor, seed=0, samples=8)
        self.groups = json.dumps([group_record(group, [0.0] * 8, task.weights)])
        measures = ("mean", "missing", "group_std", "advantage_share")
        self.names = [
            "reward",
            *PLAIN_CHARTS,
            *(f"rewards/{name}/{each}" for name in task.weights for each in measures),
        ]

    def grow(self, count: int) -> None:
        with self.run.rollouts_log.open("a") as rollouts, self.run.metrics_log().open("a") as metrics:
            for step in range(self.steps + 1, self.steps + count + 1):
                line = {"step": step, "rollouts_offset": rollouts.tell(), **{n: self.rng.random() for n in self.names}}
                rollouts.write(f'{{"step": {step}, "groups": {self.groups}}}\n')
                metrics.write(json.dumps(line) + "\n")
                if step % self.run.config.train.eval_steps == 0:
                    append_record(self.run.validation_log, {"step": step, "reward": self.rng.random()})
        self.steps += count


def refresh(run: Run) -> None:
    """What Monitor does when there is a new step."""
    status_view(run, run.status(), 0)
    stored_evaluation(run)
    findings_view(findings_of(run))
    charts_value(charts_of(run), run.id)
    open_step(run, None)


def open_step(run: Run, step: int | None) -> None:
    for group in (step_rollouts(run, step) or {})["groups"]:
        group_view(group, list(run.config.weights))


def milliseconds(work: Callable[..., None], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        for size in (SIZES[0], *SIZES):  # the first only loads the libraries
            made = MadeUpRun(RunStore(Path(home)))
            made.grow(size)
            first, later = milliseconds(refresh, made.run), []
            for _ in range(LOOKS):
                made.grow(1)
                later.append(milliseconds(refresh, made.run))
            opening = median(milliseconds(open_step, made.run, size // look) for look in range(1, LOOKS + 1))
            print(
                f"{size:>7,} steps: first look {first:.0f} ms, refresh {median(later):.0f} ms, a step {opening:.1f} ms"
            )


if __name__ == "__main__":
    main()
