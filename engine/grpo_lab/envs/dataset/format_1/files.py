"""Format 1's reading of files and Hub datasets into rows."""

import csv
import datetime
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.format_1.rows import GUESSES, Row, placeholders
from grpo_lab.envs.dataset.options import DatasetOptions

Cells = list[str]


def read_rows(options: DatasetOptions, source: str, split: str) -> Iterator[Row]:
    try:
        for row in _read(options, source, split):
            judge = row.get("reward_model")
            is_verls = isinstance(judge, dict) and "ground_truth" in judge
            yield {"ground_truth": row["reward_model"]["ground_truth"], **row} if is_verls else row
    except (OSError, ValueError, LookupError, AttributeError, RecursionError, BadZipFile, csv.Error) as error:
        raise InputError(f"{Path(source).name} cannot be read: {error}") from None


def _read(options: DatasetOptions, source: str, split: str) -> Iterable[Row]:
    path, suffix = Path(source), Path(source).suffix.lower()
    given = [options.prompt_column, options.answer_column, options.demonstration_column, options.group_column]
    known = {*GUESSES["prompt_column"], *GUESSES["answer_column"]}
    known |= {name.strip().casefold() for name in (*given, *placeholders(options)) if name}
    if not path.is_absolute():
        from datasets import load_dataset

        return load_dataset(source, options.config, split=split, revision=options.revision)
    if suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        return (row for batch in ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
    if suffix == ".xlsx":
        return _read_workbook(path, known, options.sheet)
    if suffix in (".csv", ".tsv"):
        separators = "\t,;|" if suffix == ".tsv" else ",;\t|"
        separator = max(separators, key=lambda each: _fitness(_sample(_lines(path, each)), known))
        return _records(_lines(path, separator), known)
    return _read_json(path)


class _TypedFloat(float):
    def __init__(self, text: str | float) -> None:
        self.text = str(text)

    def __str__(self) -> str:
        return self.text


def _read_json(path: Path) -> Iterator[Row]:
    text = path.read_text(encoding="utf-8-sig").strip()
    is_list = text.startswith("[")
    is_lines = not is_list and path.suffix.lower() != ".json"
    decoder = json.JSONDecoder(parse_float=_TypedFloat if is_lines else lambda typed: _TypedFloat(str(Decimal(typed))))
    start, filled = 0, re.compile(r"\S")
    while found := filled.search(text, start):
        value, end = decoder.raw_decode(text, found.start())
        if is_list:
            yield from value
        else:
            yield from (_wrapped_table(value) if not (is_lines or start) else None) or [value]
        start = end


def _wrapped_table(document: Row) -> list[Row] | None:
    nested = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return nested[0] if len(nested) == 1 and not {"role", "name", "type"} & nested[0][0].keys() else None


def _lines(path: Path, separator: str) -> Iterator[Cells]:
    csv.field_size_limit(2**30)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for cells in csv.reader(file, delimiter=separator, skipinitialspace=True):
            yield [cell.replace("\r\n", "\n") for cell in cells]


def _read_workbook(path: Path, known: set[str], wanted: str | None) -> Iterator[Row]:
    from grpo_lab.envs.dataset.format_1.workbook import open_sheets

    def lines(sheet: Any) -> Iterator[Cells]:
        return ([_as_shown(cell.value, cell.number_format or "") for cell in cells] for cells in sheet.iter_rows())

    with path.open("rb") as file:
        sheets = {each.title: each for each in open_sheets(file) if wanted or each.sheet_state == "visible"}
        samples = {name: sample for name, each in sheets.items() if (sample := _sample(lines(each)))}
        tables = [name for name, sample in samples.items() if _known(sample[_header_place(sample, known)], known)]
        yield from _records(lines(sheets[wanted or (tables or list(samples))[0]]), known)


def _as_shown(value: Any, number_format: str) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if not isinstance(value, int | float):
        return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)
    shape = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", number_format)
    if shape is None:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    thousands, digits, decimals, percent = shape.groups("")
    width = len(digits) + (len(decimals) + 1 if decimals else 0)
    return format(value, f"0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}")


def _sample(lines: Iterable[Cells]) -> list[Cells]:
    return list(islice(filter(_filled, lines), 50))


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _known(cells: Cells, known: set[str]) -> int:
    return sum(cell.strip().casefold() in known for cell in cells)


def _header_place(sample: list[Cells], known: set[str]) -> int:
    usual = Counter(map(_filled, reversed(sample))).most_common(1)[0][0]
    first_full = next(place for place, cells in enumerate(sample) if _filled(cells) >= usual)
    named = enumerate(_known(cells, known) for cells in sample[:12])
    return next((place for place, count in named if count > 1 or (count and place == first_full)), first_full)


def _fitness(sample: list[Cells], known: set[str]) -> tuple[int, bool, float]:
    if not sample:
        return 0, False, 0.0
    header, *rows = sample[_header_place(sample, known) :]
    regular = sum(len(cells) == len(header) for cells in rows) / len(rows) if rows else 0.0
    return _known(header, known), len(header) > 1 and regular > 0.5, regular


def _records(lines: Iterator[Cells], known: set[str]) -> Iterator[Row]:
    sample = _sample(lines)
    place = _header_place(sample, known)
    header = [cell.strip() for cell in sample[place]]
    for line in chain(sample[place + 1 :], lines):
        cells = [cell.strip() for cell in line]
        if any(cells) and cells not in (header, ["```"]):
            yield {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}
