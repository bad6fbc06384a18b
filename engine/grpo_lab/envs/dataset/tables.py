"""Rows from a file or the Hub, one at a time, so that a preview reads only the first."""

import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from grpo_lab.core.errors import InputError
from grpo_lab.core.failures import SIGN_IN
from grpo_lab.envs.dataset.formats.delimited import read_delimited
from grpo_lab.envs.dataset.formats.json_rows import read_json
from grpo_lab.envs.dataset.formats.limits import MAX_BYTES, within_limits
from grpo_lab.envs.dataset.formats.values import Label, Row
from grpo_lab.envs.dataset.options import DatasetOptions

__all__ = ["MAX_BYTES", "SUFFIXES", "Label", "Row", "newest_revision", "read_file", "read_hub"]

TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".xlsx", *(f"{suffix}.gz" for suffix in TEXT_SUFFIXES))
HUB_BATCH_ROWS = 100
# What the libraries raise for a file that is damaged, or is not what its name says.
DAMAGE = (OSError, EOFError, ValueError, TypeError, LookupError, SyntaxError, BadZipFile, zlib.error)


def read_file(path: Path, known: Collection[str], sheet: str | None = None, whole: bool = False) -> Iterator[Row]:
    """`known` are lower-case column names, which help to find a header. `sheet` picks one of several tables.

    `whole` is for writing the rows out again. It keeps empty rows and row numbers, and a cell may be a `Cell`.
    """
    suffix = next((each for each in SUFFIXES if path.name.lower().endswith(each)), None)
    if suffix is None:
        raise InputError(
            f"{path.name} is not a kind of file that can be read. Save it as one of: {', '.join(SUFFIXES)}"
        )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"is over the limit of {MAX_BYTES / 2**30:g} GB. Use a sample of it.")
        rows = _file_rows(path, suffix.removesuffix(".gz"), known, sheet, whole)
        yield from _with_one_spelling(within_limits(rows), known)
    except InputError as error:
        raise InputError(f"{path.name} {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except DAMAGE as error:
        raise InputError(f"{path.name} cannot be read as {suffix[1:]}: {error}") from None


def _file_rows(path: Path, suffix: str, known: Collection[str], sheet: str | None, whole: bool) -> Iterator[Row]:
    # openpyxl and pyarrow are slow to import.
    if suffix == ".xlsx":
        from grpo_lab.envs.dataset.formats.workbook import read_workbook

        return read_workbook(path, known, sheet, whole)
    if suffix == ".parquet":
        from grpo_lab.envs.dataset.formats.parquet import read_parquet

        return read_parquet(path)
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, known, prefer_tabs=suffix == ".tsv", whole=whole)
    return read_json(path, known, sheet, by_line=suffix != ".json")


def read_hub(options: DatasetOptions, split: str, streaming: bool) -> Iterator[Row]:
    from datasets import load_dataset

    try:
        data = load_dataset(options.path, options.config, split=split, revision=options.revision, streaming=streaming)
        yield from _with_one_spelling(within_limits(_hub_rows(data), any_size=True), known=())
    except InputError as error:
        raise InputError(f"{options.path} {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{options.path} is no file here, and cannot be loaded from the Hub: {error} "
            f"Check its id, config and split. If it is private, {SIGN_IN}."
        ) from None


def _hub_rows(data: Any) -> Iterator[Row]:
    from datasets import Features, Image

    from grpo_lab.envs.dataset.formats.arrow_values import arrow_rows

    features = data.features or Features()  # a stream may not know them
    described = features.to_dict()
    # An image may be a path in the dataset's repository, which only the library can open.
    images = [name for name, feature in features.items() if isinstance(getattr(feature, "feature", feature), Image)]
    for batch in data.with_format("arrow").iter(HUB_BATCH_ROWS):
        for number, row in enumerate(arrow_rows(batch, described)):
            for name in images:
                (row[name],) = features.decode_column([batch[name][number].as_py()], name)
            yield row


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


def _with_one_spelling(rows: Iterator[Row], known: Collection[str]) -> Iterator[Row]:
    """`Answer` in one row and `answer` in another are one column, under the spelling that came first."""
    spellings: dict[str, str] = {}
    distinct: set[str] = set()  # names such as X and x, which one row has with different values
    for number, row in enumerate(rows, start=1):
        names = {key: key.strip().casefold() for key in row}
        for name in _clashes(row, names):
            if name in known:
                raise InputError(f"row {number} has two columns called {name!r}, with different values")
            distinct.add(name)
        merged: Row = {}
        for key, name in names.items():
            spelling = key if name in distinct else spellings.setdefault(name, key.strip())
            if merged.get(spelling) is None:
                merged[spelling] = row[key]
        yield merged


def _clashes(row: Row, names: dict[str, str]) -> Iterator[str]:
    values: dict[str, Any] = {}
    for key, name in names.items():
        if row[key] is not None and values.setdefault(name, row[key]) != row[key]:
            yield name
