"""The table whose rows are to be answered. It is read afresh for each use, so none of it stays in memory."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.fingerprints import file_digest
from grpo_lab.envs.dataset.examples import unnested
from grpo_lab.envs.dataset.tables import Row, read_file

EXACT_INTEGERS = 2**53  # up to here, a float holds them all


def kind_of(cell: Any) -> type:
    """Its plain type. A number with more digits than a float holds, such as a long id, is a Decimal."""
    if isinstance(cell, str):
        return str
    if isinstance(cell, float):
        return float if Decimal(str(cell)) == Decimal(repr(float(cell))) else Decimal
    if isinstance(cell, int) and abs(cell) > EXACT_INTEGERS:
        return Decimal
    return type(cell)


class Table:
    def __init__(self, path: Path, known: Collection[str], sheet: str | None) -> None:
        """Reads it to its end, so that a fault in the last line shows before any work is done."""
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        self.path, self.known, self.sheet = path, known, sheet
        self.size = 0
        self.is_unnested = False  # whether an entry of the file is several rows here
        self.columns: dict[str, set[type]] = {}  # the kinds of each one's values
        for row in self.rows():
            self.size += 1
            for name, cell in row.items():
                self.columns.setdefault(name, set()).add(kind_of(cell))
        if not self.size:
            raise InputError(f"{path.name} has no rows.")
        self.digest = file_digest(path)

    def rows(self) -> Iterator[Row]:
        try:
            for row in read_file(self.path, self.known, self.sheet, whole=True):
                if "paragraphs" in row:  # SQuAD's layout, in which an entry holds many questions
                    self.is_unnested = True
                    yield from unnested([row])
                else:
                    yield row
        except InputError as error:
            raise InputError(str(error).replace("env.sheet", "the sheet option")) from None

    def check_unchanged(self) -> None:
        if not self.path.is_file() or file_digest(self.path) != self.digest:
            raise InputError(f"{self.path.name} changed while it was being answered. Start again.")
