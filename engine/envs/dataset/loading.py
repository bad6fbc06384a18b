"""From a dataset's options to its examples and splits."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from engine.envs.contract import Fits, Split, as_text, prompt_text
from engine.envs.dataset.columns import Columns, Example, known_names
from engine.envs.dataset.options import DatasetOptions
from engine.envs.dataset.pictures import entries_of, file_named
from engine.envs.dataset.splitting import Keys, split_rows
from engine.envs.dataset.tables import Row, read_file, read_hub
from engine.errors import InputError, blaming
from engine.settings import suggest

PREVIEW_ROWS = 1000


class Source(NamedTuple):
    columns: Columns
    examples: list[Example]


class Loaded(NamedTuple):
    examples: list[Example]  # those with a prompt, a second source's last
    splits: dict[Split, list[int]]
    notes: list[str]


def load(options: DatasetOptions, fits: Fits, limit: int | None) -> Loaded:
    examples, keys, ends, rows_read = [], [], [], 0
    for columns, found in read_sources(options, limit):
        rows_read += len(found)
        for example in found:
            if example.prompt is not None:
                examples.append(example)
                group = as_text(example.row.get(columns.group or columns.image or ""))  # no image on both sides
                keys.append(Keys(comparable(prompt_text(example.prompt)), comparable(group)))
        ends.append(len(examples))
    # Split first, so that models with other tokenizers hold out the same rows.
    placed = split_rows(keys, range(ends[0], ends[-1]), options.test_fraction, options.split_seed)
    splits = {
        name: [row for row in rows if fits(examples[row].prompt or "", options.max_prompt_length)]
        for name, rows in placed.items()
    }
    placed_count, used_count = (sum(map(len, each.values())) for each in (placed, splits))
    left_out = (
        f"Left out: {rows_read - len(examples):,} empty, {placed_count - used_count:,} over the prompt length, "
        f"{len(examples) - placed_count:,} repeating a held-out prompt or group."
    )
    if options.difficulty is not None:
        splits = _of_one_difficulty(options, examples, splits)
    if not splits["train"]:
        raise InputError(f"No row is left to train on. {left_out} See env.prompt_column and env.max_prompt_length.")
    scope = f"Of the first {limit:,} rows: " if limit and rows_read >= limit else ""
    train, validation, test = (len(splits[name]) for name in ("train", "validation", "test"))
    sizes = f"{scope}{train:,} to train on, {validation:,} for validation, {test:,} for the test."
    return Loaded(examples, splits, [sizes, left_out])


def _of_one_difficulty(
    options: DatasetOptions, examples: list[Example], splits: dict[Split, list[int]]
) -> dict[Split, list[int]]:
    names = {comparable(name): name for name in examples[0].row}
    if (column := names.get(comparable(options.difficulty_column or ""))) is None:
        raise InputError(f"env.difficulty_column: a difficulty needs one of these: {', '.join(names.values())}")
    levels = [comparable(as_text(example.row.get(column))) for example in examples]
    if (wanted := comparable(str(options.difficulty))) not in levels:
        raise InputError(
            f"No row has the difficulty {options.difficulty!r}. {suggest(wanted, sorted(set(levels))[:20])}"
        )
    return {name: [row for row in rows if levels[row] == wanted] for name, rows in splits.items()}


def read_sources(options: DatasetOptions, limit: int | None) -> Iterator[Source]:
    """The data, then any second source of held-out rows."""
    sources = [("env.path", options.path, options.split)]
    if options.test_path:
        sources.append(("env.test_path", options.test_path, options.test_split or "test"))
    elif options.test_split and options.on_hub:
        sources.append(("env.test_split", options.path, options.test_split))
    for key, source, split in sources:
        with blaming(key):
            rows = read_rows(options, source, split, limit)
            columns = Columns(options, column_names(rows[:PREVIEW_ROWS]), _folder_of(source))
            examples = [_example(columns, row, number) for number, row in enumerate(rows, start=1)]
        options = options.model_copy(update=columns.chosen())  # a second file must not guess differently
        yield Source(columns, examples)


def read_rows(options: DatasetOptions, source: str | None, split: str, limit: int | None) -> list[Row]:
    if not source:
        raise InputError("needs a file or a Hub dataset's id")
    if Path(source).is_absolute():
        stream = read_file(Path(source), known_names(options), options.sheet)
    elif source == options.path:
        stream = read_hub(options, split, streaming=limit is not None)
    else:
        raise InputError(f"there is no file {source}")
    if rows := list(map(with_verls_answer, islice(stream, limit))):
        return rows
    raise InputError(f"{Path(source).name} has no rows")


def image_files(options: DatasetOptions) -> list[Path]:
    column = comparable(options.image_column or "")

    def named_in(source: str, limit: int | None) -> set[Path]:
        rows = read_rows(options, source, options.split, limit)
        cells = (cell for row in rows for name, cell in row.items() if comparable(name) == column)
        return {file for cell in cells for entry in entries_of(cell) if (file := file_named(entry, _folder_of(source)))}

    sources = filter(None, (options.path, options.test_path) if column and not options.on_hub else ())
    # A file that holds its images is large, and is not read to its end for nothing.
    return sorted(file for source in sources if named_in(source, PREVIEW_ROWS) for file in named_in(source, None))


def _folder_of(source: str | None) -> Path | None:
    return Path(source).parent if source and Path(source).is_absolute() else None


def with_verls_answer(row: Row) -> Row:
    judge = row.get("reward_model")
    return (
        {"ground_truth": judge["ground_truth"], **row} if isinstance(judge, dict) and "ground_truth" in judge else row
    )


def column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _example(columns: Columns, row: Row, number: int) -> Example:
    try:
        return columns.example(row)
    except InputError as error:
        raise InputError(f"row {number}: {error}") from None


def comparable(text: str) -> str:
    return " ".join(normalize("NFC", text).casefold().split())
