"""Rows from a file or the Hub, one at a time, so that a preview reads only the first."""

import codecs
import json
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from engine.envs.dataset.grids import read_delimited, read_workbook
from engine.envs.dataset.options import DatasetOptions
from engine.errors import InputError
from engine.failures import SIGN_IN

Row = dict[str, Any]
MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")


class Label(str):
    """A `ClassLabel` value: its name, with the number that the dataset stores."""

    number: int

    def __new__(cls, name: str, number: int) -> "Label":
        label = super().__new__(cls, name)
        label.number = number
        return label

    def __reduce__(self) -> tuple[type["Label"], tuple[str, int]]:
        return Label, (str(self), self.number)


def read_file(path: Path, known: Collection[str], sheet: str | None = None) -> Iterator[Row]:
    """`known` are lower-case column names, which help to find a header."""
    suffix = path.suffix.lower()
    try:
        if suffix not in SUFFIXES:
            raise InputError(f"is not a kind of file that can be read. Save it as one of: {', '.join(SUFFIXES)}")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"is over the limit of {MAX_BYTES / 2**30:g} GB. Use a sample of it.")
        if suffix in (".csv", ".tsv"):
            yield from _limited(read_delimited(path, known))
        elif suffix == ".xlsx":
            yield from _limited(read_workbook(path, known, sheet))
        else:
            yield from _limited(_read_parquet(path) if suffix == ".parquet" else _read_json(path))
    except InputError as error:
        raise InputError(f"{path.name} {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except (OSError, ValueError, LookupError, SyntaxError, BadZipFile) as error:
        raise InputError(f"{path.name} cannot be read as {suffix[1:]}: {error}") from None


def read_hub(options: DatasetOptions, split: str, streaming: bool) -> Iterator[Row]:
    from datasets import load_dataset

    try:
        rows = load_dataset(options.path, options.config, split=split, revision=options.revision, streaming=streaming)
        yield from _limited(iter(rows))
    except InputError as error:
        raise InputError(f"{options.path} {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{options.path} is no file here, and cannot be loaded from the Hub: {error} "
            f"Check its id, config and split. If it is private, {SIGN_IN}."
        ) from None


def newest_revision(dataset: str) -> str | None:
    import httpx
    from huggingface_hub import dataset_info
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        return dataset_info(dataset, timeout=10).sha
    except (HfHubHTTPError, ValueError):
        raise InputError(
            f"{dataset} is neither a file nor a Hub dataset that you can read. If it is private, {SIGN_IN}."
        ) from None
    except (httpx.TransportError, OfflineModeIsEnabled):
        return None  # the cache may have it


def _limited(rows: Iterator[Row]) -> Iterator[Row]:
    for count, row in enumerate(rows, start=1):
        if count > MAX_ROWS:
            raise InputError(f"is over the limit of {MAX_ROWS:,} rows. Use a sample of it.")
        yield row


def _read_parquet(path: Path) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=1024):
            yield from batch.to_pylist()


def _read_json(path: Path) -> Iterator[Row]:
    """A list of objects or an object a line, whatever the file's suffix says."""
    with path.open(encoding="utf-8-sig") as file:
        opening = file.read(4096).lstrip()
    is_lines = not opening.startswith("[") and path.suffix.lower() != ".json"
    for place, row in _json_lines(path) if is_lines else _json_values(path, "item" if opening[:1] == "[" else ""):
        if not isinstance(row, dict):
            raise InputError(f"{place}: a row must be a JSON object, with a key for each column")
        wrapped = _wrapped_table(row) if place == "document 1" else None
        yield from wrapped or [row]


def _wrapped_table(document: Row) -> list[Row] | None:
    """{"data": [rows]} wraps a table; {"messages": [...]} is a row."""
    nested = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return nested[0] if len(nested) == 1 and not {"role", "name", "type"} & nested[0][0].keys() else None


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line, parse_float=_TypedFloat)
            except (ValueError, RecursionError) as error:
                raise InputError(f"line {number}: not valid JSON ({error})") from None


def _json_values(path: Path, prefix: str) -> Iterator[tuple[str, Any]]:
    import ijson

    count = 0
    with path.open("rb") as file:
        file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
        try:
            for count, value in enumerate(ijson.items(file, prefix, multiple_values=True), start=1):
                # ijson gives fractions as Decimals, which print as they were typed.
                yield f"{prefix or 'document'} {count}", _with_floats(value)
        except ijson.JSONError as error:
            raise InputError(f"is not valid UTF-8 JSON after row {count}: {str(error).splitlines()[0]}") from None


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    return _TypedFloat(str(value)) if isinstance(value, Decimal) else value


class _TypedFloat(float):
    """A float that prints as it was typed, so that the answer 1.50 does not become 1.5."""

    def __init__(self, text: str | float) -> None:
        self.text = str(text)

    def __str__(self) -> str:
        return self.text
