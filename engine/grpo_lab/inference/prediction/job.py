"""One table and one model: what has been answered so far, and writing that out. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import WorkError
from grpo_lab.core.fingerprints import model_files, stamp
from grpo_lab.envs.dataset.formats.values import Cell
from grpo_lab.envs.dataset.tables import Row
from grpo_lab.evaluation.comparison import digest
from grpo_lab.inference.prediction.progress import Completion, ProgressLog
from grpo_lab.inference.prediction.prompts import header_names
from grpo_lab.inference.prediction.table import Table
from grpo_lab.inference.prediction.writers import COMPLETION, write_table
from grpo_lab.runs.choices import choose
from grpo_lab.runs.run import Run

ROWS_NAMED = 10
PROBLEMS_NAMED = 10
OTHER_PROBLEMS = "no completion, for other reasons"


@dataclass
class Problem:
    count: int = 0
    first_rows: list[int] = field(default_factory=list)  # from 1, below the header


@dataclass
class Predictions:
    """What was written."""

    file: Path
    model: str
    rows: int
    answered: int = 0
    waiting: int = 0  # rows that a stop left for later
    problems: dict[str, Problem] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, number: int, completion: Completion | None) -> None:
        if completion is None:
            self.waiting += 1
            return
        if completion.text is not None:
            self.answered += 1
        if completion.problem:
            has_room = completion.problem in self.problems or len(self.problems) < PROBLEMS_NAMED
            is_named = has_room or completion.text is not None
            problem = self.problems.setdefault(completion.problem if is_named else OTHER_PROBLEMS, Problem())
            problem.count += 1
            if len(problem.first_rows) < ROWS_NAMED:
                problem.first_rows.append(number)

    def remarks(self) -> list[str]:
        lines = []
        for text, problem in self.problems.items():
            rows = ", ".join(map(str, problem.first_rows))
            if problem.count > ROWS_NAMED:
                rows += f" and {problem.count - ROWS_NAMED:,} more"
            lines.append(f"{'Row' if problem.count == 1 else 'Rows'} {rows}: {text.removesuffix('.')}.")
        return [*lines, *self.notes]

    def headline(self) -> str:
        return f"Answered {self.answered:,} of {self.rows:,} rows."

    def __str__(self) -> str:
        return "\n".join([f"{self.headline()} {self.model}.", *self.remarks(), f"Written to {self.file}"])


def _as_written(cell: Any) -> Any:
    return cell.written if isinstance(cell, Cell) and isinstance(cell.written, str) else cell


class Job:
    def __init__(self, run: Run, source: Path, checkpoint: str = "", sheet: str | None = None) -> None:
        self.config = run.config
        self.choice = choose(run, checkpoint or "recommended")
        self.decoding = Decoding.of(run.config.sampling, greedy=True)
        self.table = Table(source, header_names(run.config), sheet)
        # Outside the run's folder, which is backed up and shared.
        self.folder = run.folder.parents[1] / "predictions"
        self.log = ProgressLog(self.folder / f"{run.id}-{self._key()}.jsonl")

    def finish(self, target: Path) -> Predictions:
        """Once every row has been answered."""
        result = self.write(target, may_wait=False)
        self.log.delete()
        return result

    def write(self, target: Path, may_wait: bool = True) -> Predictions:
        """Every row, with the completions that there are."""
        self.table.check_unchanged()
        result = Predictions(target, self.choice.label, self.table.size)
        renamed = self.renamed_columns
        for old, new in renamed.items():
            result.notes.append(f"The table's own column {old} is kept as {new}.")
        result.notes += write_table(target, self.table, renamed, self._answered_rows(result, may_wait))
        return result

    @cached_property
    def renamed_columns(self) -> dict[str, str]:
        """Those whose name the completions take."""
        taken = {name.casefold() for name in self.table.columns}
        free_names = (f"{COMPLETION}_{number}" for number in count(1) if f"{COMPLETION}_{number}" not in taken)
        return {name: next(free_names) for name in self.table.columns if name.casefold() == COMPLETION}

    def _answered_rows(self, result: Predictions, may_wait: bool) -> Iterator[Row]:
        for number, row, completion in zip(count(1), self.table.rows(), self.log.in_order(self.table.size)):
            if completion is None and not may_wait:
                raise WorkError("The same job finished elsewhere just now, and cleared the completions. Start again.")
            result.add(number, completion)
            cells = {self.renamed_columns.get(name, name): _as_written(cell) for name, cell in row.items()}
            yield cells | {COMPLETION: completion.text if completion else None}

    def _key(self) -> str:
        """Completions are reused only for the same rows from the same weights."""
        weights = Path(self.choice.adapter or self.choice.model)
        stamps = [stamp(file) for file in model_files(weights)] if weights.is_absolute() else []
        return digest([self.table.digest, self.table.sheet, repr(self.choice), stamps, repr(self.decoding)])
