"""A new table's rows as the prompts that training would have made of them."""

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.core.messages import ToolChat, as_text, messages_of, prompt_text, split_prefill
from grpo_lab.envs.dataset import format_1
from grpo_lab.envs.dataset.choices import WRONG_OPTION_COLUMN
from grpo_lab.envs.dataset.columns import Columns, column_names, known_names
from grpo_lab.envs.dataset.examples import Example, ExampleReader, unnested, with_nested_columns
from grpo_lab.envs.dataset.format_1.rows import placeholders
from grpo_lab.envs.dataset.loading import PREVIEW_ROWS, read_rows
from grpo_lab.envs.dataset.options import NONE, DatasetOptions
from grpo_lab.envs.dataset.tables import Row, read_hub
from grpo_lab.inference.prediction.table import Table
from grpo_lab.rollouts.task import Task

Reader = Callable[[Row], Example]


class Recipe(NamedTuple):
    """How training made a prompt of a row."""

    read: Reader
    needed: list[str]  # columns
    optional: list[str]


def header_names(config: RunConfig) -> set[str]:
    """In lower case, for finding the table's header."""
    return known_names(config.env if isinstance(config.env, DatasetOptions) else DatasetOptions(name="dataset"))


def prompt_reader(config: RunConfig, table: Table) -> Reader:
    """The training data says which columns make a prompt. Any other is hidden, whatever it is called."""
    first_rows = list(islice(unnested(table.rows()), PREVIEW_ROWS))
    names = list(dict.fromkeys([*table.columns, *column_names(first_rows)]))
    if isinstance(config.env, DatasetOptions):
        make_recipe = _format_1_recipe if config.env.run_format == 1 else _dataset_recipe
        recipe = make_recipe(config.env, _training_rows(config.env, names), table.path.parent)
    else:
        recipe = _environment_recipe(config, first_rows, table.path)

    sources = {}
    for wanted in (*recipe.needed, *recipe.optional):
        found = _find(wanted, names)
        if found is not None:
            sources[wanted] = found
    missing = [repr(name) for name in recipe.needed if name not in sources]
    if missing:
        raise InputError(
            f"{table.path.name} has no column {' or '.join(missing)}, which this run's prompts are made from. "
            f"Its columns are: {', '.join(names[:30])}."
        )

    def read(row: Row) -> Example:
        cells = with_nested_columns(row)
        return recipe.read({wanted: cells.get(name) for wanted, name in sources.items()})

    return read


def _training_rows(options: DatasetOptions, new_names: list[str]) -> list[Row]:
    """The first, unless a column of the new table might have been filled only further down."""
    rows = _read_training_rows(options, PREVIEW_ROWS)
    filled = [name for name in column_names(rows) if any(as_text(row.get(name)) for row in rows)]
    if len(rows) == PREVIEW_ROWS and any(_find(name, filled) is None for name in new_names):
        return _read_training_rows(options, None)
    return rows


def _read_training_rows(options: DatasetOptions, limit: int | None) -> list[Row]:
    if options.on_hub:  # from the cache that training filled, where a preview would stream them
        return list(islice(unnested(read_hub(options, options.split, streaming=False)), limit))
    return read_rows(options, options.path, options.split, limit)


def _dataset_recipe(options: DatasetOptions, rows: list[Row], folder: Path) -> Recipe:
    columns = Columns(options, rows)
    needed, optional = [], []
    for name in columns.seen:
        is_question = name == columns.prompt or name in columns.in_template.values()
        if is_question or all(as_text(row.get(name)) for row in rows[:PREVIEW_ROWS]):
            needed.append(name)
        else:
            optional.append(name)
    if columns.answer and columns.choices and WRONG_OPTION_COLUMN.fullmatch(_plain(columns.choices[0])):
        needed.append(columns.answer)  # it is one of the options
    if columns.task:  # which may have its own decoding
        optional.append(columns.task)
    return Recipe(ExampleReader(columns, rows, folder).read, needed, optional)


def _format_1_recipe(options: DatasetOptions, rows: list[Row], folder: Path) -> Recipe:
    _, chosen = format_1.read_examples(options, [dict.fromkeys(column_names(rows))], None)
    unused = dict.fromkeys(("answer_column", "demonstration_column", "group_column"))
    options = options.model_copy(update=chosen | unused)
    needed = placeholders(options) or [str(options.prompt_column)]
    needed += [name for name in (options.image_column, options.task_column) if name and name != NONE]
    optional = ["tools"] if _find("tools", column_names(rows)) else []
    return Recipe(lambda row: format_1.read_examples(options, [row], folder)[0][0], needed, optional)


def _environment_recipe(config: RunConfig, rows: list[Row], path: Path) -> Recipe:
    """A row holds what the environment would show. It goes out as the environment's own prompts do."""
    with closing(Task(config)) as task:
        env = task.prepare(quick=True).env
        with closing(env.replay(env.problem("train", 0))) as episode:
            usual = episode.observe()
    opening = messages_of(usual)[0]
    options = DatasetOptions(
        name="dataset",
        answer_column=NONE,
        choices_columns=NONE,
        system_prompt=prompt_text([opening]) if opening["role"] == "system" else None,
        prefill=split_prefill(usual)[1] or None,
        raw_prompt=isinstance(usual, str),
    )
    tools = {"tools": usual.tools} if isinstance(usual, ToolChat) else {}
    try:
        columns = Columns(options, [row | tools for row in rows])
    except ConfigError:
        raise InputError(f"{path.name} needs a column called prompt, with text or chat messages.") from None
    reader = ExampleReader(columns, rows, path.parent)
    return Recipe(lambda row: reader.read(row | tools), [], columns.seen)


def _find(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if _plain(name) == _plain(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
