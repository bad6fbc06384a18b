"""A small and a large home to time the product in, and a stopwatch.

The model is tiny and the Hub is on loopback, so the times are the product's own, and not a model's or a network's.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil
import xlsxwriter

from benchmarks.workload import WORDS
from grpo_lab.config.loading import to_toml
from grpo_lab.core.files import append_record, read_records
from grpo_lab.core.seeds import seeded
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore

# By name, or mypy would follow into the tests, which have no annotations. The first points children at its Hub.
import_module("tests.conftest")
hub, tiny, browsing = (import_module(f"tests.support.{name}") for name in ("stand_in_hub", "tiny", "browser"))
VALIDATION_STEPS = 50


class Size(NamedTuple):
    runs: int
    steps: int
    rows: int


Cost = dict[str, float]  # seconds, by what was measured
Costs = Iterator[tuple[str, Cost]]


@dataclass(frozen=True)
class Case:
    size: Size
    store: RunStore
    run: Run  # the newest and the long one: stopped, with one step to go
    files: Path

    def dataset(self, suffix: str = "csv") -> Path:
        """A TOML file for one step on this case's rows, of 40 words each."""
        data, config = self.files / f"rows.{suffix}", self.files / f"{suffix}.toml"
        if not data.exists():
            rng, words = seeded(0), WORDS.split()
            rows = ({"question": " ".join(rng.choices(words, k=40)), "answer": str(n)} for n in range(self.size.rows))
            WRITERS[suffix](pd.DataFrame(rows), data)
            settings = tiny.dataset_config(self.run.config.model, data, train__max_steps=1, eval__episodes=20)
            config.write_text(to_toml(settings), encoding="utf-8")
        return config


def _write_like_excel(rows: pd.DataFrame, path: Path) -> None:
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([rows.columns, *rows.values]):
            sheet.write_row(number, 0, row)


WRITERS: dict[str, Callable[[pd.DataFrame, Path], Any]] = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "json": lambda rows, path: rows.to_json(path, orient="records"),
    "parquet": lambda rows, path: rows.to_parquet(path),
    "xlsx": _write_like_excel,
    "by-column.xlsx": lambda rows, path: rows.to_excel(path, index=False, engine="xlsxwriter"),
}


def train_a_pattern(folder: Path) -> Run:
    """The real run that every other is made from."""
    model = tiny.save_model(folder / "model", teach=True, initializer_range=0.05)
    return tiny.train_here(RunStore(folder), tiny.tiny_config(model, warm_start__steps=2, eval__episodes=20))


def make_case(folder: Path, size: Size, pattern: Run) -> Case:
    store = RunStore(folder / "home")
    ids = [f"20200101-{number:06}-rhythm-0000" for number in range(size.runs)]
    for run_id in ids:
        shutil.copytree(pattern.folder, store.folder / run_id)
    run = store.get(ids[-1])
    lengthen(run, size.steps)
    _move_the_checkpoint(run, size.steps)
    (folder / "files").mkdir()
    return Case(size, store, store.get(run.id), folder / "files")


def lengthen(run: Run, steps: int) -> None:
    """Its first steps again and again, until it has done `steps`."""
    real = zip(read_records(run.metrics_log()), read_records(run.rollouts_log), range(4), strict=False)
    turns = cycle([(numbers, json.dumps(record["groups"])) for (numbers, _), (record, _), _ in real])
    todo = range(run.steps_done() + 1, steps + 1)
    with run.rollouts_log.open("a") as rollouts, run.metrics_log().open("a") as metrics:
        for step, (numbers, groups) in zip(todo, turns, strict=False):
            metrics.write(json.dumps(numbers | {"step": step, "rollouts_offset": rollouts.tell()}) + "\n")
            rollouts.write(f'{{"step": {step}, "groups": {groups}}}\n')
            if step % VALIDATION_STEPS == 0:
                append_record(run.validation_log, {"step": step, "reward": numbers["reward"]})


def _move_the_checkpoint(run: Run, step: int) -> None:
    _, checkpoint = run.latest_checkpoint()
    checkpoint.rename(checkpoint.with_name(str(step)))
    longer = run.config.model_copy(update={"train": run.config.train.model_copy(update={"max_steps": step + 1})})
    (run.folder / "config.toml").write_text(to_toml(longer), encoding="utf-8")
    for folder in (run.final_adapter, run.folder / "evaluations"):
        shutil.rmtree(folder)
    with run.editing_status() as status:
        status.state = "stopped"


def cost_of(work: Callable[[], object], **pids: int) -> Cost:
    """The wait, and the CPU time of each named process, or of this one, with all that it starts."""
    watched = {f"{name} CPU": pid for name, pid in pids.items()} or {"CPU": os.getpid()}
    before, began = {name: _cpu_seconds(pid) for name, pid in watched.items()}, time.perf_counter()
    work()
    wait = time.perf_counter() - began
    return {"wait": wait} | {name: _cpu_seconds(pid) - before[name] for name, pid in watched.items()}


def _cpu_seconds(pid: int) -> float:
    process, total = psutil.Process(pid), 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])  # its own, and that of its children that have ended
    return total
