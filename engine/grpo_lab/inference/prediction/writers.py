"""Writing rows in the format that a file's suffix names, a few at a time. In a spreadsheet, text stays text."""

import csv
import gzip
import json
import math
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import atomically
from grpo_lab.envs.dataset.formats.values import Cell, WrittenFloat
from grpo_lab.envs.dataset.tables import SUFFIXES, Row
from grpo_lab.inference.prediction.table import Table, kind_of

COMPLETION = "completion"
FORMULA = re.compile(r"\s*[=+\-@]")
NUMBER = re.compile(r"[+-]?\d[\d,.]*([eE][+-]?\d+)?%?|[+-]?\.\d+|[+-]")  # which a spreadsheet does not run
SHEET_ROWS, SHEET_COLUMNS, SHEET_CELL, SHEET_DIGITS = 1_048_575, 16_384, 32_767, 15
# What XML cannot hold or would change, and text that already looks like the escape for that.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
PARQUET_ROWS = 1024
OTHER_FORMATS = "Write CSV, JSONL or Parquet instead."


def suffix_of(target: Path) -> str:
    for suffix in SUFFIXES:
        if target.name.lower().endswith(suffix):
            return suffix
    raise InputError(f"{target.name} is not a kind of file that can be written. End it in: {', '.join(SUFFIXES)}")


def check_fits(target: Path, table: Table) -> None:
    """So that a table that the format cannot hold is refused before its rows are answered."""
    if suffix_of(target) != ".xlsx":
        return
    if table.size > SHEET_ROWS or len(table.columns) >= SHEET_COLUMNS:
        raise InputError(f"A sheet holds {SHEET_ROWS:,} rows and {SHEET_COLUMNS:,} columns. {OTHER_FORMATS}")
    for number, row in enumerate(table.rows(), start=1):
        for name, cell in row.items():
            _sheet_text(cell_text(cell), number, name)


def write_table(target: Path, table: Table, renamed: dict[str, str], rows: Iterator[Row]) -> list[str]:
    """`rows` are the table's, with its columns `renamed` and a completion added. Returns notes for the person."""
    suffix = suffix_of(target)
    columns = {renamed.get(name, name): types for name, types in table.columns.items()}
    columns[COMPLETION] = {str}
    with atomically(target, durably=True) as partial:
        if suffix == ".xlsx":
            _write_workbook(partial, list(columns), rows)
        elif suffix == suffix_of(table.path) == ".parquet" and not table.is_unnested:
            _extend_parquet(partial, table.path, renamed, rows)
        elif suffix == ".parquet":
            _write_parquet(partial, columns, rows)
        else:
            return _write_text(partial, suffix, list(columns), rows)
    return []


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # as the readers take an image
        return f"data:application/octet-stream;base64,{b64encode(value).decode()}"
    return json_text(value)


def json_text(value: Any) -> str:
    """With each number as it was written."""
    if isinstance(value, dict):
        pairs = [f"{json_text(key)}: {json_text(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(json_text, value)) + "]"
    if isinstance(value, WrittenFloat):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=_unusual_value)


def _unusual_value(value: Any) -> str:
    return cell_text(value) if isinstance(value, bytes) else str(value)


def _write_text(path: Path, suffix: str, names: list[str], rows: Iterator[Row]) -> list[str]:
    kind = suffix.removesuffix(".gz")
    encoding = "utf-8-sig" if suffix in (".csv", ".tsv") else "utf-8"  # without the mark, Excel misreads UTF-8
    open_file: Any = open if kind == suffix else gzip.open
    with open_file(path, "wt", encoding=encoding, newline="") as file:
        if kind in (".csv", ".tsv"):
            return _write_delimited(file, "," if kind == ".csv" else "\t", names, rows)
        if kind == ".json":
            for number, row in enumerate(rows):
                file.write((",\n" if number else "[\n") + json_text(row))
            file.write("\n]\n")
        else:
            file.writelines(json_text(row) + "\n" for row in rows)
    return []


def _write_delimited(file: TextIO, separator: str, names: list[str], rows: Iterator[Row]) -> list[str]:
    writer = csv.writer(file, delimiter=separator)
    guarded = 0
    for row in _with_header(names, rows):
        texts = [cell_text(row.get(name)) for name in names]
        for column, text in enumerate(texts):
            if FORMULA.match(text) and not NUMBER.fullmatch(text.strip()):
                texts[column] = f"'{text}"
                guarded += 1
        writer.writerow(texts)
    if not guarded:
        return []
    return [
        f"Cells that a spreadsheet would run as formulas now open with an apostrophe: {guarded:,}. "
        "The other formats leave them as they are."
    ]


def _with_header(names: list[str], rows: Iterable[Row]) -> Iterable[Row]:
    return chain([{name: name for name in names}], rows)


def _write_workbook(path: Path, names: list[str], rows: Iterator[Row]) -> None:
    from openpyxl import Workbook  # slow to import

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Predictions")
    sheet.freeze_panes = "A2"
    with closing(sheet):
        for number, row in enumerate(_with_header(names, rows)):
            sheet.append([_sheet_cell(sheet, row.get(name), number, name) for name in names])
    book.save(path)


def _sheet_cell(sheet: Any, value: Any, row: int, column: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if value is None or value == "":
        return None
    if isinstance(value, Cell):  # a sheet's number, date or truth value
        cell = WriteOnlyCell(sheet, value.written)
        cell.number_format = value.number_format
        return cell
    if isinstance(value, bool) or _is_sheet_number(value):
        return WriteOnlyCell(sheet, value)
    text = _sheet_text(cell_text(value), row, column)
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl takes =1+1 for a formula, and #N/A for an error
    if not text[0].isalpha():
        cell.quotePrefix = True  # so that it is still text after an edit
    return cell


def _is_sheet_number(value: Any) -> bool:
    """One with more digits, such as an id, would be rounded."""
    if isinstance(value, int):
        return abs(value) < 10**SHEET_DIGITS
    return kind_of(value) is float and math.isfinite(value)


def _sheet_text(text: str, row: int, column: str) -> str:
    escaped = NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(escaped) > SHEET_CELL:  # openpyxl would cut it without a word
        raise InputError(f"Row {row}'s {column} is over a sheet's {SHEET_CELL:,} characters a cell. {OTHER_FORMATS}")
    return escaped


def _write_parquet(path: Path, columns: dict[str, set[type]], rows: Iterator[Row]) -> None:
    """A column of one plain type keeps it. Any other is JSON, which the readers give back as it was."""
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    plain_types = {str: pyarrow.string(), bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64()}
    fields = {}
    for name, types in columns.items():
        kinds = types - {type(None)} or {str}
        if float in kinds:
            kinds -= {int}
        fields[name] = plain_types.get(kinds.pop(), pyarrow.json_()) if len(kinds) == 1 else pyarrow.json_()
    with ParquetWriter(path, pyarrow.schema(fields)) as writer:
        while batch := list(islice(rows, PARQUET_ROWS)):
            cells = {}
            for name, kind in fields.items():
                cells[name] = [row.get(name) for row in batch]
                if kind == pyarrow.json_():
                    cells[name] = [None if cell is None else json_text(cell) for cell in cells[name]]
            writer.write_table(pyarrow.table(cells, schema=writer.schema))


def _extend_parquet(path: Path, source: Path, renamed: dict[str, str], rows: Iterator[Row]) -> None:
    """The source's own columns are copied, so each keeps its exact type."""
    import pyarrow
    from pyarrow.parquet import ParquetFile, ParquetWriter

    with ParquetFile(source) as file:
        fields = [field.with_name(renamed.get(field.name.strip(), field.name)) for field in file.schema_arrow]
        described = None if renamed else file.schema_arrow.metadata  # it names the columns
        schema = pyarrow.schema([*fields, (COMPLETION, pyarrow.string())], described)
        with ParquetWriter(path, schema) as writer:
            for batch in file.iter_batches(PARQUET_ROWS):
                completions = [row[COMPLETION] for row in islice(rows, batch.num_rows)]
                writer.write_batch(pyarrow.record_batch([*batch.columns, completions], schema=schema))
