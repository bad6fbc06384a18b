"""A Parquet file's rows. Its size is checked before it is unpacked, as a few bytes can stand for any number."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import compute, types
from pyarrow.parquet import ParquetFile

from grpo_lab.envs.dataset.formats.arrow_values import arrow_rows, is_list
from grpo_lab.envs.dataset.formats.limits import MAX_DEPTH, check_bytes, check_rows, check_values, too_deep
from grpo_lab.envs.dataset.formats.values import Row

BATCH_ROWS = 1024
BUFFER_BYTES = 2**20  # without a buffer, a whole column is read for its first row


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        with ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield from _rows(path, file)
    except (pyarrow.ArrowException, OSError) as error:
        if "deep" in str(error).lower():
            raise too_deep("a column") from None
        raise ValueError(str(error)) from None


def _rows(path: Path, file: Any) -> Iterator[Row]:
    _check_stated_sizes(file)
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    repeated_bytes = 0
    for group in range(file.num_row_groups):
        rows = file.metadata.row_group(group).num_rows
        # The rest of a group is measured only if it is asked for, which a preview does not.
        size = _dictionary_bytes(path, file, group, BATCH_ROWS)
        check_bytes(repeated_bytes + size)
        rows_read = 0
        for batch in file.iter_batches(_batch_rows(file, group), row_groups=[group]):
            yield from arrow_rows(batch, features)
            rows_read += batch.num_rows
            if rows_read == BATCH_ROWS < rows:
                size = _dictionary_bytes(path, file, group, rows)
                check_bytes(repeated_bytes + size)
        repeated_bytes += size


def _chunks(file: Any, group: int) -> list[Any]:
    """What the file says of each column in a group of rows. A nested column has one for each of its leaves."""
    described = file.metadata.row_group(group)
    return [described.column(number) for number in range(described.num_columns)]


def _check_stated_sizes(file: Any) -> None:
    check_rows(file.metadata.num_rows)
    size = 0
    values = 0
    for group in range(file.num_row_groups):
        for number, chunk in enumerate(_chunks(file, group)):
            column = file.schema.column(number)
            if column.max_repetition_level > MAX_DEPTH:
                raise too_deep(f"column {column.path.partition('.')[0]!r}")
            size += max(chunk.total_uncompressed_size, column.length * chunk.num_values)
            values += chunk.num_values
    check_bytes(size)
    check_values(values)


def _batch_rows(file: Any, group: int) -> int:
    """Text that is stored as its difference from the last cannot be measured unread, so it is read in small steps."""
    if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in _chunks(file, group)):
        return 8
    return BATCH_ROWS


def _dictionary_bytes(path: Path, file: Any, group: int, rows: int) -> int:
    """The text in a group's first rows, in the columns that store each distinct text once."""
    leaves = []
    for number, chunk in enumerate(_chunks(file, group)):
        is_delta = any(name.startswith("DELTA") for name in chunk.encodings)
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and not is_delta:
            leaves.append(number)
    if not leaves:
        return 0
    with ParquetFile(
        path,
        metadata=file.metadata,
        read_dictionary=leaves,
        buffer_size=BUFFER_BYTES,
        pre_buffer=False,
    ) as packed:
        batch = next(packed.reader.iter_batches(rows, [group], column_indices=leaves), None)
        return 0 if batch is None else sum(map(_unpacked_bytes, batch.columns))


def _unpacked_bytes(array: Any) -> int:
    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary)
        return compute.sum(lengths.take(array.indices)).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    if types.is_map(array.type) or is_list(array.type):
        return _unpacked_bytes(array.values)
    return array.nbytes
