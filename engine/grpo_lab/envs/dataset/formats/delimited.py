"""CSV and TSV: finding the separator, and telling quotes that enclose a cell from quotes that are its text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.grids import Line, header_place, known_names, records, sample_of
from grpo_lab.envs.dataset.formats.limits import MAX_BYTES, open_text
from grpo_lab.envs.dataset.formats.values import Cell

LINES_BEFORE_TRUSTING_QUOTES = 1000
csv.field_size_limit(MAX_BYTES)


class _StrayQuoteError(InputError):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(
            f"line {number}: a quotation mark {problem}. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        )
        self.number = number


def read_delimited(
    path: Path, known: Collection[str], prefer_tabs: bool, whole: bool = False
) -> Iterator[dict[str, str]]:
    """`known` are lower-case names that mark a header."""
    samples = {}
    for separator in "\t,;|" if prefer_tabs else ",;\t|":
        samples[separator] = sample_of(line for line, _ in _parse(path, separator, strict=False))
    separator = max(samples, key=lambda each: _fitness(samples[each], known))
    sample = samples[separator]
    if not sample:
        return iter(())
    header = sample[header_place(sample, known)]
    lines = _tabbed_lines(path, header) if separator == "\t" else _quoted_lines(path, separator, header)
    return records(_as_written(lines, header) if whole else lines, known, whole)


def _as_written(lines: Iterator[Line], header: Line) -> Iterator[Line]:
    empty = 0
    for line in lines:
        if not line.cells:
            empty += line.length > 1 or header.length == 1  # with several columns, a blank line is no row
            continue
        for column, text in line.cells.items():
            if line.written[column] != text:
                line.cells[column] = Cell(text, line.written[column])
        line.empty_above, empty = empty, 0
        yield line


def _fitness(sample: list[Line], known: Collection[str]) -> tuple[int, bool, float]:
    if not sample:
        return 0, False, 0.0
    header, *rows = sample[header_place(sample, known) :]
    regular = sum(line.length == header.length for line in rows) / max(len(rows), 1)
    # A lone column that is known fits any separator; then the best is one that splits nothing.
    return known_names(header, known), header.length > 1 and regular > 0.5, regular


def _line(number: int, cells: list[str]) -> Line:
    filled = {}
    for column, cell in enumerate(cells):
        text = cell.strip()
        if text:
            filled[column] = text.replace("\r\n", "\n")
    return Line(number, filled, len(cells), cells)


def _parse(path: Path, separator: str, strict: bool) -> Iterator[tuple[Line, list[str]]]:
    """Each record, and the lines of text that it was made from."""
    source: list[str] = []

    def remembering(file: Iterator[str]) -> Iterator[str]:
        for text in file:
            source.append(text)
            yield text

    number = 1
    with open_text(path) as file:
        try:
            for cells in csv.reader(remembering(file), delimiter=separator, strict=strict, skipinitialspace=True):
                yield _line(number, cells), source.copy()
                number += len(source)
                source.clear()
        except csv.Error as error:
            raise _StrayQuoteError(number, f"is unclosed or has text after it ({error})") from None


def _quoted_lines(path: Path, separator: str, header: Line) -> Iterator[Line]:
    """Two stray quotes make valid CSV, in which the rows between them are one cell."""
    trusted = False
    for line, source in _parse(path, separator, strict=True):
        if not trusted and _looks_like_rows(source, separator, header):
            trusted = _quotes_on_purpose(path, separator, header)
            if not trusted:
                last = line.number + len(source) - 1
                raise _StrayQuoteError(
                    line.number,
                    f"makes one cell of the rows down to line {last} (if that is meant, quote the header's names too)",
                )
        yield line


def _looks_like_rows(source: list[str], separator: str, header: Line) -> bool:
    """Whether each line of a record would be a whole row, if quotes meant nothing."""
    if len(source) == 1 or header.length == 1 or any('""' in text for text in source):
        return False
    rows = [text.rstrip("\r\n").split(separator) for text in source if text.strip()]
    if any(len(cells) != header.length for cells in rows):
        return False
    if separator == "\t" or ('"' in rows[0] and '"' in rows[-1]):
        return True
    # In prose and verse, a space or the line's end follows every comma.
    inner = "".join(source).split('"')[1::2]
    return any(piece[:1].strip() for cell in inner for piece in cell.split(separator)[1:])


def _quotes_on_purpose(path: Path, separator: str, header: Line) -> bool:
    """Whether the header is quoted, or another cell plainly has several lines."""
    for line, source in _parse(path, separator, strict=True):
        if line.number == header.number and source[0].startswith('"'):
            return True
        if len(source) > 1 and not _looks_like_rows(source, separator, header):
            return True
    return False


def _tabbed_lines(path: Path, header: Line) -> Iterator[Line]:
    """Spreadsheets quote a TSV's cells, and most programs do not. A stray quote shows which kind this is."""
    lines = _quoted_lines(path, "\t", header)
    try:
        first = list(islice(lines, LINES_BEFORE_TRUSTING_QUOTES))
    except _StrayQuoteError as error:
        yield from _unquoted_lines(path, header, 1, error)
        return
    yield from first
    try:
        yield from lines
    except _StrayQuoteError as error:
        yield from _unquoted_lines(path, header, error.number, error)


def _unquoted_lines(path: Path, header: Line, start: int, stray: _StrayQuoteError) -> Iterator[Line]:
    with open_text(path) as file:
        for number, text in islice(enumerate(file, start=1), start - 1, None):
            cells = text.rstrip("\r\n").split("\t")
            if number > header.number and '"' in text and len(cells) != header.length:
                raise stray  # the file needs its quotes after all
            yield _line(number, cells)
