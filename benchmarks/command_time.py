"""Every command and every tab's main action, in a small and a large home: `python -m benchmarks.command_time`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.cases import WRITERS, Case, Cost, Costs, Size, cost_of, hub, make_case, train_a_pattern
from benchmarks.tab_time import tab_costs
from grpo_lab.config.loading import load_config
from grpo_lab.diagnosis.preview import preview
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.run import Run

SIZES = (Size(runs=2, steps=100, rows=1_000), Size(runs=500, steps=100_000, rows=100_000))


def command_costs(case: Case) -> Costs:
    run, data, files = case.run.id, case.dataset(), case.files
    (files / "replies.jsonl").write_text((json.dumps({"question": "?", "answer": "1", "completion": "1"}) + "\n") * 100)
    commands: dict[str, list[object]] = {
        "--help": [],
        "runs": [],
        "runs --json": [],
        "findings": [run],
        "rollouts --step": [case.size.steps // 2, run],
        "rollouts --text": ["in no reply", run],
        "rename": [run, "The long one"],
        "preview": [data],
        "score": [data, files / "replies.jsonl"],
        "baselines": ["quickstart"],
        "check": [data],
        "train": [data],
        "eval": [run],
        "eval --json": [run],  # by now it is stored
        "report": [run, files / "report"],
        "export": [run, files / "adapter"],
        "export --merged": [run, files / "merged"],
        "push": [run, f"{hub.USER}/steps-{case.size.steps}"],
        "deploy --dry-run": [files / "space", f"{hub.USER}/space"],
        "resume": [run],
    }
    for name, arguments in commands.items():
        yield name, cost_of(partial(_grpo_lab, *name.split(), *arguments))
    yield "stop", cost_of(partial(_grpo_lab, "stop", case.store.create(case.run.config).id))
    yield "delete", cost_of(partial(_grpo_lab, "delete", run))


def _grpo_lab(*arguments: object) -> None:
    command = [sys.executable, "-m", "grpo_lab_ui.cli.main", *map(str, arguments)]
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{ended.stderr}")


def format_costs(case: Case) -> Costs:
    """In a process that has its libraries and the tokenizer, as the app's have after their first use."""
    for suffix in WRITERS:
        config = load_config(str(case.dataset(suffix)))
        list(preview(config))
        yield f"{suffix}: preview", cost_of(partial(list, preview(config)))
        yield f"{suffix}: Start", cost_of(partial(case.store.create, config))
        with closing(Task(config)) as task:
            yield f"{suffix}: the worker's load", cost_of(task.prepare)


PARTS = {"commands": command_costs, "tabs": tab_costs, "formats": format_costs}


def measure(part: str, size: Size, pattern: Run) -> dict[str, Cost]:
    costs = {}
    with tempfile.TemporaryDirectory() as folder:
        case = make_case(Path(folder), size, pattern)
        os.environ.update(GRPO_LAB_HOME=str(case.store.home), HF_TOKEN=hub.TOKEN)
        for name, cost in PARTS[part](case):
            print(f"{size.runs} runs, {name}:", *(f"{key} {value:.2f}" for key, value in cost.items()), file=sys.stderr)
            costs[name] = cost
    return costs


def _table(title: str, small: dict[str, Cost], large: dict[str, Cost]) -> str:
    columns = list(next(iter(small.values())))
    rows = [[title, *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(f"{small[name][each]:.2f} → {large[name][each]:.2f}" for each in columns)] for name in small]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="repeatable")
    parts = parser.parse_args().only or PARTS
    for label, size in zip(("Small", "Large"), SIZES, strict=True):
        print(f"{label}: {size.runs:,} runs, one of {size.steps:,} steps, and {size.rows:,} rows.")
    with tempfile.TemporaryDirectory() as scratch:
        pattern = train_a_pattern(Path(scratch))
        for part in parts:
            small, large = (measure(part, size, pattern) for size in SIZES)
            print(f"\nSeconds, small → large.\n\n{_table(part, small, large)}", flush=True)


if __name__ == "__main__":
    main()
