"""Previewing and loading a small and a large dataset in each format: `python -m benchmarks.dataset_time`."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xlsxwriter

from benchmarks.workload import WORDS
from engine.config import RunConfig
from engine.config_files import load_config
from engine.envs.dataset.tables import read_file
from engine.preview import preview
from engine.runs.store import RunStore
from engine.seeds import seeded
from engine.task import Task

SMALL, LARGE = 1_000, 100_000


def write_like_excel(rows: pd.DataFrame, path: Path) -> None:
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([rows.columns, *rows.values]):
            sheet.write_row(number, 0, row)


WRITERS: dict[str, Callable[[pd.DataFrame, Path], Any]] = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "json": lambda rows, path: rows.to_json(path, orient="records"),
    "parquet": lambda rows, path: rows.to_parquet(path),
    "xlsx": write_like_excel,
    "by-column.xlsx": lambda rows, path: rows.to_excel(path, index=False, engine="xlsxwriter"),
}


def write_dataset(folder: Path, suffix: str, count: int) -> RunConfig:
    rng, words = seeded(count), WORDS.split()
    rows = pd.DataFrame({"question": " ".join(rng.choices(words, k=40)), "answer": str(n)} for n in range(count))
    path = folder / f"{count}.{suffix}"
    WRITERS[suffix](rows, path)
    return load_config("own-data", [f"env.path={path}", "rewards.exact_match=1"])


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def measure(folder: Path, suffix: str) -> str:
    small, large = (write_dataset(folder, suffix, count) for count in (SMALL, LARGE))
    previews = [seconds(partial(lambda config: list(preview(config)), each), repeats=3) for each in (small, large)]
    reading = seconds(lambda: list(read_file(folder / f"{LARGE}.{suffix}", {"question"})))
    queueing = seconds(lambda: RunStore(folder).create(large))
    loading = seconds(lambda: Task(large).prepare())
    return "".join(f"{value:14.2f}" for value in (*previews, reading, queueing, loading))


def main() -> None:
    titles = ("preview small", "preview large", "bare read", "Start", "worker's load")
    print(f"Seconds, with the tokenizer loaded. Small is {SMALL:,} rows; the rest is for {LARGE:,}.")
    print(" " * 15 + "".join(f"{title:>14}" for title in titles))
    with tempfile.TemporaryDirectory() as folder:
        for suffix in WRITERS:
            print(f"{suffix:15}{measure(Path(folder), suffix)}", flush=True)


if __name__ == "__main__":
    main()
