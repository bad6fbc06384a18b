"""An evaluation's rows: sliced by a column, ranked by how much each problem changed, or written as CSV."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.settings import suggest
from grpo_lab.evaluation.statistics import TIE_DIGITS, paired_interval, tally
from grpo_lab.evaluation.stored import Rows

FORMULA_OPENINGS = ("=", "+", "-", "@")
MAX_SLICES = 12
QUANTILES = 4


def column_names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for case in rows.cases for name in case.columns))


def slice_table(rows: Rows, column: str, judged: str, rival: str) -> list[list[str]]:
    """A header, and a row for each of the column's values."""
    known = column_names(rows)
    if column not in known:
        hint = suggest(column, known) if known else "They have no columns."
        raise InputError(f"The problems have no column {column!r}. {hint}")
    table = [[column, "Problems", judged, rival, "Difference", "Wins / ties / losses"]]
    for label, places in _slices([case.columns.get(column, "") for case in rows.cases]).items():
        first = [rows.trials[judged].totals[place] for place in places]
        second = [rows.trials[rival].totals[place] for place in places]
        difference = str(paired_interval(first, second)) if len(places) > 1 else f"{first[0] - second[0]:+z.3f}"
        means = (f"{fmean(totals):z.3f}" for totals in (first, second))
        table.append([label, str(len(places)), *means, difference, str(tally(first, second))])
    return table


def largest_changes(rows: Rows, judged: str, rival: str, count: int) -> dict[str, list[tuple[int, float]]]:
    """The problems' numbers, with their differences."""
    pairs = zip(rows.trials[judged].totals, rows.trials[rival].totals, strict=True)
    changes = sorted(enumerate(round(a - b, TIE_DIGITS) for a, b in pairs), key=lambda pair: -abs(pair[1]))
    return {
        "Largest gains": [pair for pair in changes if pair[1] > 0][:count],
        "Largest regressions": [pair for pair in changes if pair[1] < 0][:count],
    }


def _slices(cells: list[str]) -> dict[str, list[int]]:
    """Many numbers go into quartiles; of many texts the commonest are kept, and the rest go together."""
    import pandas as pd  # slow to import, and most commands slice nothing

    numbers = pd.to_numeric(pd.Series(cells), errors="coerce")
    is_numeric = all(
        pd.notna(number) and abs(number) < 1e300 for number, cell in zip(numbers, cells, strict=True) if cell
    )
    counts = Counter(cells)
    if is_numeric and len(counts) > MAX_SLICES:
        bins = numbers.groupby(pd.qcut(numbers, QUANTILES, duplicates="drop"), observed=True)
        slices = {f"{part.min():g} to {part.max():g}": part.index.tolist() for _, part in bins}
        return slices | ({"(empty)": numbers.index[numbers.isna()].tolist()} if "" in counts else {})
    kept = [cell for cell, _ in counts.most_common(MAX_SLICES)]
    if is_numeric:
        kept.sort(key=lambda cell: float(cell or "inf"))
    slices = {cell or "(empty)": [place for place, each in enumerate(cells) if each == cell] for cell in kept}
    rest = [place for place, cell in enumerate(cells) if cell not in kept]
    return slices | ({"(all others)": rest} if rest else {})


def write_csv(tasks: Mapping[str, Rows], path: Path) -> None:
    """A line for each task, policy, problem and sample."""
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
                line = {"task": task, "policy": policy, "problem": problem, "sample": sample, "total": attempt.total}
                line |= {f"layer/{name}": score for name, score in attempt.layers.items()}
                line |= {f"missing/{name}": value for name, value in attempt.stand_ins.items()}
                line |= {"prompt": case.prompt, "answer": case.answer, "reply": "\n".join(attempt.replies)}
                if attempt.observations:
                    line["observations"] = "\n\n".join(attempt.observations)
                line["finished"] = attempt.finished
                yield line | {f"column/{name}": cell for name, cell in case.columns.items()}


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that opens like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_OPENINGS) else cell
