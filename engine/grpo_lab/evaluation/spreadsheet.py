"""An evaluation's rows as CSV: a line for each policy, problem and sample."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from grpo_lab.evaluation.stored import Rows

FORMULA_OPENINGS = ("=", "+", "-", "@")


def write_csv(tasks: Mapping[str, Rows], path: Path) -> None:
    lines = [line for task, rows in tasks.items() for line in _lines(task, rows)]
    header = list(dict.fromkeys(name for line in lines for name in line))
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel misreads UTF-8
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_as_text(line.get(name)) for name in header] for line in lines)


def _lines(task: str, rows: Rows) -> Iterator[dict[str, Any]]:
    for policy, trial in rows.trials.items():
        for problem, (case, samples) in enumerate(zip(rows.cases, trial.attempts, strict=True), start=1):
            for sample, attempt in enumerate(samples, start=1):
                yield {
                    **{"task": task, "policy": policy, "problem": problem, "sample": sample, "total": attempt.total},
                    **{f"layer/{name}": score for name, score in attempt.layers.items()},
                    **{f"missing/{name}": value for name, value in attempt.stand_ins.items()},
                    **{"prompt": case.prompt, "answer": case.answer, "reply": "\n".join(attempt.replies)},
                    "finished": attempt.finished,
                    **{f"column/{name}": cell for name, cell in case.columns.items()},
                }


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that opens like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_OPENINGS) else cell
