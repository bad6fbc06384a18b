"""From the lines of a CSV file or a sheet to rows: finding the header, and skipping what is no part of the table."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.limits import check_columns

LINES_SAMPLED = 50
HEADER_WITHIN = 12
UNCALCULATED = ""  # a formula with no stored value; cells that are simply empty are left out of a line


@dataclass
class Line:
    number: int  # in the file
    cells: dict[int, str]  # those that hold something, by column from 0
    length: int = 0  # in a text file: its cells, with the empty ones
    written: Sequence[str] = ()  # and those cells, with their spaces
    empty_above: int = 0  # rows since the last that held something
    # The rest is for sheets. A merged cell's text is in its first column, on each of its lines.
    merged_across: dict[int, int] = field(default_factory=dict)  # first column: last column
    merged_with_above: bool = False


def sample_of(lines: Iterable[Line]) -> list[Line]:
    return list(islice((line for line in lines if line.cells), LINES_SAMPLED))


def known_names(line: Line, known: Collection[str]) -> int:
    return sum(cell.casefold() in known for cell in line.cells.values())


def header_place(sample: list[Line], known: Collection[str]) -> int:
    """Known names mark a header. Without them it is the first line that is as full as most, as titles are narrower."""
    usual = Counter(len(line.cells) for line in reversed(sample)).most_common(1)[0][0]
    first_full = next(place for place, line in enumerate(sample) if len(line.cells) >= usual)
    for place, line in enumerate(sample[:HEADER_WITHIN]):
        names = known_names(line, known)
        # Below the first full line, one known word may be just a value; two make a header.
        if names > 1 or (names and place == first_full):
            return place
        if place == first_full - 1 and _is_header_with_gaps(line, sample[first_full], known):
            return place
    return first_full


def _is_header_with_gaps(line: Line, below: Line, known: Collection[str]) -> bool:
    """An index column or a column of notes often has no name."""
    unnamed = below.cells.keys() - line.cells.keys()
    first = min(below.cells)
    if unnamed == {first} and below.cells[first].isdecimal():
        return True
    if known_names(below, known):
        return False
    if known_names(line, known):
        return len(line.cells) > 1 or unnamed == {first}
    return len(line.cells) > 1 and unnamed == {first}


def records(lines: Iterator[Line], known: Collection[str], whole: bool = False) -> Iterator[dict[str, str]]:
    """`whole` keeps the empty rows inside the table, and its column of row numbers."""
    sample = sample_of(lines)
    if not sample:
        return
    place = header_place(sample, known)
    header = sample[place]
    body = sample[place + 1 :]
    while body and body[0].merged_with_above:  # a header of several lines: the lowest name counts
        header = Line(header.number, header.cells | body[0].cells, merged_across=header.merged_across)
        body = body[1:]
    width = max([*header.cells, *header.merged_across.values()]) + 1
    _check_formulas(header, body)
    names = _column_names(header, body, width, whole)
    for line in chain(body, lines):
        if not line.cells or _is_decoration(line, header, names):
            continue
        if max(line.cells) >= width:
            raise InputError(
                f"line {line.number} has more cells than the header's {width}. "
                "Put a value that holds the separator in quotes, and give every column a name."
            )
        if whole:
            for _ in range(line.empty_above):
                yield dict.fromkeys(names.values(), "")
        row = {name: line.cells.get(column, "") for column, name in names.items()}
        for first, last in line.merged_across.items():
            for column in range(first + 1, min(last + 1, width)):
                if column in names:
                    row[names[column]] = line.cells[first]
        yield row


def _column_names(header: Line, body: list[Line], width: int, whole: bool) -> dict[int, str]:
    names = dict(header.cells)
    for line in body:
        for column, cell in line.cells.items():
            is_row_number = column < min(header.cells) and cell.isdecimal()
            if column < width and column not in names and (whole or not is_row_number):
                names[column] = f"column {column + 1}"
    check_columns(len(names))
    for name, count in Counter(name.casefold() for name in names.values()).items():
        if count > 1:
            raise InputError(f"line {header.number}: the header has two columns called {name!r}")
    return dict(sorted(names.items()))


def _check_formulas(header: Line, body: list[Line]) -> None:
    """A workbook that a program wrote has formulas, and no values for them until a spreadsheet saves it."""
    for column, name in header.cells.items():
        below = {line.cells[column] for line in body if column in line.cells}
        if name == UNCALCULATED or below == {UNCALCULATED}:
            raise InputError(
                f"has formulas with no stored values in the column {name or column + 1!r}. "
                "Open it in a spreadsheet, calculate it and save it."
            )


def _is_decoration(line: Line, header: Line, names: dict[int, str]) -> bool:
    """A repeated header, a code fence from a chat, or a heading that is merged across the whole table."""
    if line.cells == header.cells or line.cells == {0: "```"}:
        return True
    if len(line.cells) > 1 or len(names) == 1:
        return False
    return any(first <= min(names) and last >= max(names) for first, last in line.merged_across.items())
