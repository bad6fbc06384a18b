"""From a dataset's options to its examples and splits."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from grpo_lab.core.errors import InputError, blaming
from grpo_lab.core.messages import as_text
from grpo_lab.core.settings import suggest
from grpo_lab.envs.contract import Split
from grpo_lab.envs.dataset import format_1
from grpo_lab.envs.dataset.columns import Columns, known_names
from grpo_lab.envs.dataset.examples import Example, ExampleReader, unnested
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.dataset.splitting import Keys, split_rows, twin_key
from grpo_lab.envs.dataset.tables import Row, read_file, read_hub
from grpo_lab.envs.registered import Fits

PREVIEW_ROWS = 1000
ANSWERS_FOLDER = "possible_answer"  # BFCL keeps a file's answers there, under the same name


class Source(NamedTuple):
    examples: list[Example]
    chosen: dict[str, str | None]  # options, with the guesses filled in
    description: str = ""


class Loaded(NamedTuple):
    examples: list[Example]  # those with a prompt, a second source's last
    splits: dict[Split, list[int]]
    notes: list[str]


def load(options: DatasetOptions, fits: Fits, limit: int | None) -> Loaded:
    sources = list(read_sources(options, limit))
    rows_read = sum(len(source.examples) for source in sources)
    examples = [example for source in sources for example in source.examples if example.prompt is not None]
    given_test = range(sum(example.prompt is not None for example in sources[0].examples), len(examples))
    # Split first, so that models with other tokenizers hold out the same rows.
    split = format_1.split_examples if options.run_format == 1 else _split_examples
    placed = split(examples, given_test, options)
    splits = {}
    for name, rows in placed.items():
        splits[name] = [row for row in rows if fits(examples[row].prompt or "", options.max_prompt_length)]
    placed_count = sum(map(len, placed.values()))
    used_count = sum(map(len, splits.values()))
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
    notes = [f"{scope}{train:,} to train on, {validation:,} for validation, {test:,} for the test.", left_out]
    notes.append(sources[0].description)
    unanswered = [example for example in examples if example.answer is None]
    if 0 < len(unanswered) < len(examples):
        notes.append(f"Layers that need an answer skip {len(unanswered):,} rows that have none.")
    return Loaded(examples, splits, [note for note in notes if note])


def _split_examples(examples: list[Example], given_test: range, options: DatasetOptions) -> dict[Split, list[int]]:
    keys = []
    for example in examples:
        label = as_text(example.answer).casefold() if options.stratify else None
        keys.append(Keys(twin_key(example.question), twin_key(example.group), label))
    return split_rows(keys, given_test, options.test_fraction, options.split_seed)


def _of_one_difficulty(
    options: DatasetOptions, examples: list[Example], splits: dict[Split, list[int]]
) -> dict[Split, list[int]]:
    names = {name.strip().casefold(): name for name in examples[0].row}
    column = names.get((options.difficulty_column or "").strip().casefold())
    if column is None:
        raise InputError(f"env.difficulty_column: a difficulty needs one of these: {', '.join(names.values())}")
    levels = [_level(example.row.get(column)) for example in examples]
    wanted = _level(options.difficulty)
    if wanted not in levels:
        raise InputError(
            f"No row has the difficulty {options.difficulty!r}. {suggest(wanted, sorted(set(levels))[:20])}"
        )
    return {name: [row for row in rows if levels[row] == wanted] for name, rows in splits.items()}


def _level(cell: object) -> str:
    return " ".join(as_text(cell).casefold().split())


def read_sources(options: DatasetOptions, limit: int | None) -> Iterator[Source]:
    """The data, then any second source of held-out rows."""
    sources = [("env.path", options.path, options.split)]
    if options.test_path:
        sources.append(("env.test_path", options.test_path, options.test_split or "test"))
    elif options.test_split and options.on_hub:
        sources.append(("env.test_split", options.path, options.test_split))
    for key, path, split in sources:
        with blaming(key):
            rows = read_rows(options, path, split, limit)
            if options.run_format == 1:
                source = Source(*format_1.read_examples(options, rows, _folder_of(path)))
            else:
                columns = Columns(options, rows)
                columns.ask_what_is_unclear(has_more_rows=len(rows) == limit)
                source = _read_source(columns, rows, _folder_of(path), "row" if key == "env.path" else "held-out row")
        options = options.model_copy(update=source.chosen)  # a second file must not guess differently
        yield source


def _read_source(columns: Columns, rows: list[Row], folder: Path | None, row_word: str) -> Source:
    reader, examples = ExampleReader(columns, rows, folder), []
    for number, row in enumerate(rows, start=1):
        try:
            examples.append(reader.read(row, f"{row_word} {number}"))
        except InputError as error:
            raise InputError(f"row {number}: {error}") from None
    description = columns.describe()
    if not columns.answer and any(example.answer is not None for example in examples):
        origin = "the option that is marked as right" if columns.choices else "the closing assistant turn"
        description += f" The answer is {origin}."
    return Source(examples, columns.chosen() | {"closing_turn": reader.closing_turn}, description)


def read_rows(options: DatasetOptions, source: str | None, split: str, limit: int | None) -> list[Row]:
    if not source:
        raise InputError("needs a file or a Hub dataset's id")
    if not Path(source).is_absolute() and source != options.path:
        raise InputError(f"there is no file {source}")
    if options.run_format == 1:
        stream = format_1.read_rows(options, source, split)
    elif Path(source).is_absolute():
        stream = unnested(read_file(Path(source), known_names(options), options.sheet))
    else:
        stream = unnested(read_hub(options, split, streaming=limit is not None))
    rows = list(islice(stream, limit))
    if not rows:
        raise InputError(f"{Path(source).name} has no rows")
    answers_file = _answers_file(source)
    if answers_file and "id" in rows[0] and options.run_format != 1:
        answers = {as_text(row.get("id")): row for row in read_file(answers_file, ())}
        rows = [row | answers.get(as_text(row.get("id")), {}) for row in rows]
    return rows


def side_files(options: DatasetOptions) -> list[Path]:
    """The images that the data names, and its answers if they are apart."""
    files: set[Path] = set()
    for source in filter(None, () if options.on_hub else (options.path, options.test_path)):
        files.update(filter(None, [_answers_file(source)]))
        # A file that holds its images is large, and is not read to its end for nothing.
        if _image_files(options, source, PREVIEW_ROWS):
            files |= _image_files(options, source, None)
    return sorted(files)


def _image_files(options: DatasetOptions, source: str, limit: int | None) -> set[Path]:
    rows = read_rows(options, source, options.split, limit)
    reader = ExampleReader(Columns(options, rows), rows, Path(source).parent)
    return {file for row in rows for file in reader.image_files(row)}


def _answers_file(source: str) -> Path | None:
    path = Path(source)
    file = path.parent / ANSWERS_FOLDER / path.name
    return file if path.is_absolute() and file.is_file() else None


def _folder_of(source: str | None) -> Path | None:
    return Path(source).parent if source and Path(source).is_absolute() else None
