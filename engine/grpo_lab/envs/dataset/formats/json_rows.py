"""The rows in a JSON file: a list, an object a line, or one object that holds the table."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.json_scanner import JsonScanner
from grpo_lab.envs.dataset.formats.limits import MAX_DEPTH, open_text
from grpo_lab.envs.dataset.formats.values import Row

LONG = 1000  # an object or list with this many objects in it is a table, and is given out as it is read
PARTS_OF_A_ROW = ("choices", "options", "answers", "tools", "functions")
FOR_EVERY_ROW = ("task_prefix", "instruction", "instructions", "system_prompt")  # beside a table, not in it
HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")


def read_json(path: Path, known: Collection[str], sheet: str | None, by_line: bool) -> Iterator[Row]:
    """`sheet` is the key of the table, in an object with several. `by_line` is what the file's suffix suggests."""
    with open_text(path) as file:
        scanner = JsonScanner(file)
        if scanner.peek() == "{" and not by_line:
            yield from _first_object(scanner, known, sheet)
        elif scanner.peek() == "{":
            first = scanner.value()
            yield from [first] if scanner.peek() else _document_rows(first, known, sheet)
        while scanner.peek():
            if scanner.peek() == "[":
                yield from _rows(scanner.items())
            else:
                place = f"line {scanner.line}"
                yield _row(scanner.value(), place)


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{place}: a row must be a JSON object, with a key for each column")
    return value


def _rows(items: Iterable[Any]) -> Iterator[Row]:
    for number, item in enumerate(items, start=1):
        yield _row(item, f"item {number}")


def _table_rows(items: Iterable[Any], document: Row) -> Iterator[Row]:
    shared = {key: document[key] for key in FOR_EVERY_ROW if document.get(key) and isinstance(document[key], str)}
    for row in _rows(items):
        yield shared | row


def _first_object(scanner: JsonScanner, known: Collection[str], sheet: str | None) -> Iterator[Row]:
    """It is the first row if more follow. Otherwise it holds the table."""
    document: Row = {}
    given_out = None
    keys = scanner.keys()
    for key in keys:
        if scanner.peek() == "[":
            items = scanner.items()
            document[key] = list(islice(items, LONG))
            if given_out is None and len(document[key]) == LONG and _is_the_table(key, document, known, sheet):
                given_out = key
                yield from _table_rows(chain(document[key], items), document)
            else:
                document[key].extend(items)
        else:
            document[key] = scanner.value()
        if len(document) == LONG and all(isinstance(value, dict) for value in document.values()):
            rest = ((name, scanner.value()) for name in keys)
            yield from _rows_by_id(chain(document.items(), rest))
            return
    if given_out is None:
        yield from [document] if scanner.peek() else _document_rows(document, known, sheet)
    elif scanner.peek():
        raise InputError(f"line {scanner.line}: more follows the table. If each line is a row, name the file .jsonl.")
    elif not _is_the_table(given_out, document, known, sheet):
        raise _which_table(_tables(document, known))


def _is_the_table(key: str, document: Row, known: Collection[str], sheet: str | None) -> bool:
    """Going by as much of the document as has been read."""
    if sheet:
        return key == sheet
    return key.casefold() not in HELD_OUT and _likeliest(_tables(document, known), known) == [key]


def _document_rows(document: Row, known: Collection[str], sheet: str | None) -> Iterable[Row]:
    tables = _tables(document, known)
    if sheet in tables:
        return _table_rows(tables[sheet], document)
    if _is_header_and_lists(document):
        return (dict(zip(document["columns"], cells, strict=True)) for cells in document["data"])
    if _is_columns(document, known, tables):
        return _transposed(document)
    if _is_rows_by_id(document, known, tables):
        return _rows_by_id(document.items())
    names = _likeliest(tables, known)
    if not names:
        return [document]
    if len(names) > 1 or (sheet and len(tables) > 1):
        raise _which_table(tables)
    return _table_rows(tables[names[0]], document)


def _which_table(tables: dict[str, list[Any]]) -> InputError:
    return InputError(f"needs env.sheet set to the key of one of its tables: {', '.join(islice(tables, 20))}")


def _has_known(keys: Iterable[str], known: Collection[str]) -> bool:
    return any(key.strip().casefold() in known for key in keys)


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_conversation(value: Any) -> bool:
    return _is_objects(value) and (value[0].keys() >= {"role", "content"} or value[0].keys() >= {"from", "value"})


def _tables(document: Row, known: Collection[str], depth: int = 1) -> dict[str, list[Any]]:
    """The lists of objects that could be the table, by their keys: `data`, or `data.train` further in."""
    tables = {}
    for key, value in document.items():
        if isinstance(value, dict) and depth < MAX_DEPTH:
            for inner, table in _tables(value, known, depth + 1).items():
                tables[f"{key}.{inner}"] = table
        elif _is_objects(value) and not _is_conversation(value):
            is_part_of_a_row = key.casefold() in PARTS_OF_A_ROW and _has_known(document, known)
            if not is_part_of_a_row:
                tables[key] = value
    return tables


def _likeliest(tables: dict[str, list[Any]], known: Collection[str]) -> list[str]:
    named = [name for name, table in tables.items() if _has_known(table[0], known)]
    outermost = [name for name in tables if "." not in name]
    names = named or outermost or list(tables)
    return [name for name in names if name.casefold().split(".")[-1] == "train"] or names


def _is_header_and_lists(document: Row) -> bool:
    """pandas' `orient="split"`."""
    columns = document.get("columns")
    data = document.get("data")
    if not isinstance(columns, list) or not isinstance(data, list):
        return False
    return all(isinstance(name, str) for name in columns) and all(isinstance(cells, list) for cells in data)


def _is_columns(document: Row, known: Collection[str], tables: dict[str, list[Any]]) -> bool:
    """A list for each column, or an object from row ids to cells, which is pandas' default."""
    columns = list(document.values())
    if not columns:
        return False
    if all(isinstance(column, list) and not _is_conversation(column) for column in columns):
        return _has_known(document, known) or not tables
    if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return False
    if _has_known(columns[0], known):
        return False
    return _has_known(document, known) or all(key.isdecimal() for key in columns[0])


def _transposed(columns: Row) -> Iterator[Row]:
    first_name, first = next(iter(columns.items()))
    for name, column in columns.items():
        if len(column) != len(first):
            raise InputError(f"has {len(first):,} values in the column {first_name!r}, and {len(column):,} in {name!r}")
    for index in first if isinstance(first, dict) else range(len(first)):
        yield {name: column[index] for name, column in columns.items()}


def _is_rows_by_id(document: Row, known: Collection[str], tables: dict[str, list[Any]]) -> bool:
    rows = list(document.values())
    if not rows or not all(isinstance(row, dict) for row in rows) or _has_known(document, known):
        return False
    if _has_known(rows[0], known) or not tables:
        return True
    return len(rows) > 1 and not any(_has_known(table[0], known) for table in tables.values())


def _rows_by_id(entries: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    for key, value in entries:
        row = _row(value, f"key {key[:80]!r}")
        if not key.isdecimal():  # more than a row number, so it may be needed
            row.setdefault("id", key)
        yield row
