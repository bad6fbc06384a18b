"""CSV, TSV and xlsx, as spreadsheets save them: finding the separator, the sheet and the header."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from engine.errors import InputError

Line = tuple[int, list[str]]  # its number in the file, and its cells
LINES_SAMPLED = 50
HEADER_WITHIN = 12
csv.field_size_limit(2**30)


def read_delimited(path: Path, known: Collection[str]) -> Iterator[dict[str, str]]:
    """`known` are lower-case names that mark a header."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    separator = max(separators, key=lambda each: _fitness(_sample(_lines(path, each, strict=False)), known))
    return _records(_lines(path, separator, strict=True), known)


def read_workbook(path: Path, known: Collection[str], sheet: str | None) -> Iterator[dict[str, str]]:
    from engine.envs.dataset.workbook import open_sheets, sheet_lines  # openpyxl is slow to import

    with path.open("rb") as file:
        sheets = {each.title: each for each in open_sheets(file) if sheet or each.sheet_state == "visible"}
        samples = {name: sample for name, each in sheets.items() if (sample := _sample(sheet_lines(each)))}
        # A sheet of notes beside the table has no known column.
        tables = [name for name, lines in samples.items() if _known_names(lines[_header_place(lines, known)][1], known)]
        candidates = [sheet] if sheet else tables or list(samples)
        if len(candidates) > 1 or (sheet and sheet not in samples):
            raise InputError(f"needs env.sheet set to one of its sheets: {', '.join(samples)}")
        if candidates:
            yield from _records(sheet_lines(sheets[candidates[0]]), known)


def _lines(path: Path, separator: str, strict: bool) -> Iterator[Line]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=separator, strict=strict, skipinitialspace=True)
        start = 1
        try:
            for cells in reader:
                yield start, [cell.replace("\r\n", "\n") for cell in cells]
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"line {start}: a quotation mark is unclosed or has text after it ({error}). "
                'Put the whole cell in quotes, and write a quote inside it as "".'
            ) from None


def _sample(lines: Iterable[Line]) -> list[Line]:
    return list(islice((line for line in lines if _filled(line[1])), LINES_SAMPLED))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _known_names(cells: list[str], known: Collection[str]) -> int:
    return sum(cell.strip().casefold() in known for cell in cells)


def _header_place(sample: list[Line], known: Collection[str]) -> int:
    """The first line with a known name, or else the first that is as full as most. Titles are narrower."""
    usual = Counter(_filled(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    full = [place for place, (_, cells) in enumerate(sample) if _filled(cells) >= usual]
    named = [_known_names(cells, known) for _, cells in sample[:HEADER_WITHIN]]
    # Below the first full line, one known word may be just a value; two make a header.
    return next((place for place, count in enumerate(named) if count > 1 or (count and place == full[0])), full[0])


def _fitness(sample: list[Line], known: Collection[str]) -> tuple[int, bool, float]:
    if not sample:
        return 0, False, 0.0
    header, *rows = (cells for _, cells in sample[_header_place(sample, known) :])
    regular = sum(len(cells) == len(header) for cells in rows) / len(rows) if rows else 0.0
    # A lone column that is known fits any separator; then the best is one that splits nothing.
    return _known_names(header, known), len(header) > 1 and regular > 0.5, regular


def _records(lines: Iterator[Line], known: Collection[str]) -> Iterator[dict[str, str]]:
    sample = _sample(lines)
    if not sample:
        return
    place = _header_place(sample, known)
    header = [cell.strip() for cell in sample[place][1]]
    names = [name.casefold() for name in header if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"line {sample[place][0]}: the header has two columns called {repeated[0]!r}")
    width = max(number for number, name in enumerate(header, start=1) if name)
    for number, cells in chain(sample[place + 1 :], lines):
        if _filled(cells[width:]):
            raise InputError(
                f"line {number} has more cells than the header's {width}. "
                "Put a value that holds the separator in quotes, and give every column a name."
            )
        cells = [cell.strip() for cell in cells]
        if any(cells) and cells != header and cells != ["```"]:  # a code fence, if it was pasted from a chat
            yield {name: cell for name, cell in zip(header, chain(cells, [""] * width), strict=False) if name}
