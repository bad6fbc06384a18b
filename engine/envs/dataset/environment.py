"""A table of prompts as an environment of one step."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any
from unicodedata import normalize

from engine.envs.contract import (
    Environment,
    Episode,
    Fits,
    Layer,
    Outcome,
    Problem,
    Prompt,
    Reply,
    ScriptedPolicy,
    Split,
    prompt_text,
)
from engine.envs.dataset.columns import PROMPT_NAMES, Columns, Example, as_text, known_names
from engine.envs.dataset.options import DatasetOptions
from engine.envs.dataset.splitting import Keys, split_rows
from engine.envs.dataset.tables import Row, newest_revision, read_file, read_hub
from engine.errors import ConfigError, InputError, blaming
from engine.rewards.extraction import final_answer

PREVIEW_ROWS = 1000
ROWS_SHOWN = 5
COMMON_ANSWERS = 5


class Question(Episode):
    done = False

    def __init__(self, example: Example) -> None:
        self.example = example
        self.answer, self.columns, self.prompt_was_text = example.answer, example.row, example.prompt_was_text

    def observe(self) -> Prompt:
        return self.example.prompt or ""

    def step(self, reply: Reply) -> Outcome:
        self.done = True
        return Outcome({}, final_answer(reply.text)[-80:])

    def picture(self, reveal: bool) -> str:
        return f"<p>Answer: {escape(self.answer)}</p>" if reveal and self.answer else ""


class Dataset(Environment):
    Options = DatasetOptions
    options: DatasetOptions
    description = "Your own prompts, from a file or the Hub."
    reply_hint = "Your answer to the prompt."

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        self.examples: list[Example] = []
        self.splits: dict[Split, list[int]] = {}

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {}

    def settled_options(self) -> DatasetOptions:
        options = self.options
        if options.path and not Path(options.path).is_absolute():
            with blaming("env.path"):
                return options.model_copy(update={"revision": options.revision or newest_revision(options.path)})
        # A held-out file is checked too, but the first file's spelling of the columns is the one kept.
        chosen = [columns.chosen() for columns, _ in self._sources(PREVIEW_ROWS)]
        return options.model_copy(update=chosen[0])

    def gaps(self) -> Mapping[str, str]:
        if not self.examples and not Path(self.options.path or "").is_absolute():
            return {}  # a Hub dataset's columns are known only once it has loaded
        examples = self.examples
        if not examples:
            columns, rows = next(self._sources(PREVIEW_ROWS))
            examples = [columns.example(row) for row in rows]
        gaps = {}
        if not self.options.answer_column and not any(each.answer for each in examples):
            gaps["answers"] = f"Choose an answer column from: {', '.join(examples[0].row)}"
        if not self.options.demonstration_column and not any(each.demonstration for each in examples):
            gaps["demonstrations"] = "Choose a demonstration column"
        return gaps

    def table(self) -> list[list[str]]:
        rows = self._read("env.path", self.options.path, self.options.split, ROWS_SHOWN)
        names = _names(rows)
        return [names, *([as_text(row.get(name)) for name in names] for row in rows)]

    def prepare(self, fits: Fits, quick: bool) -> list[str]:
        limit = self.options.max_prompt_length
        keys: list[Keys] = []
        sizes, empty = [], 0
        self.examples = []
        for columns, rows in self._sources(PREVIEW_ROWS if quick else None):
            for number, row in enumerate(rows, start=1):
                try:
                    example = columns.example(row)
                except ConfigError:
                    raise
                except InputError as error:
                    raise InputError(f"row {number}: {error}") from None
                if example.prompt is None:
                    empty += 1
                    continue
                self.examples.append(example)
                group = as_text(row.get(columns.group or "")).casefold()
                keys.append(Keys(" ".join(normalize("NFC", prompt_text(example.prompt)).casefold().split()), group))
            sizes.append(len(self.examples))
        # Split first, so that models with other tokenizers hold out the same rows.
        splits = split_rows(keys, range(sizes[0], sizes[-1]), self.options.test_fraction, self.options.split_seed)
        self.splits = {
            name: [row for row in rows if fits(self.examples[row].prompt or "", limit)] for name, rows in splits.items()
        }
        placed, used = (sum(map(len, each.values())) for each in (splits, self.splits))
        left_out = (
            f"Left out: {empty:,} empty, {placed - used:,} over the prompt length, "
            f"{len(keys) - placed:,} repeating a held-out prompt or group."
        )
        if not self.splits["train"]:
            raise InputError(f"No row is left to train on. {left_out} See env.prompt_column and env.max_prompt_length.")
        scope = f"Of the first {PREVIEW_ROWS:,} rows: " if quick and len(keys) + empty >= PREVIEW_ROWS else ""
        train, validation, test = (len(self.splits[name]) for name in ("train", "validation", "test"))
        return [f"{scope}{train:,} to train on, {validation:,} for validation, {test:,} for the test.", left_out]

    def _sources(self, limit: int | None) -> Iterator[tuple[Columns, list[Row]]]:
        options = self.options
        sources = [("env.path", options.path, options.split)]
        if options.test_path:
            sources.append(("env.test_path", options.test_path, options.test_split or "test"))
        elif options.test_split and not Path(options.path or "").is_absolute():
            sources.append(("env.test_split", options.path, options.test_split))
        for key, source, split in sources:
            rows = self._read(key, source, split, limit)
            columns = Columns(options, _names(rows[:PREVIEW_ROWS]))
            options = options.model_copy(update=columns.chosen())  # a second file must not guess differently
            yield columns, rows

    def _read(self, key: str, source: str | None, split: str, limit: int | None) -> list[Row]:
        with blaming(key):
            if not source:
                raise InputError("needs a file or a Hub dataset's id")
            if Path(source).is_absolute():
                stream = read_file(Path(source), known_names(self.options), self.options.sheet)
            elif source == self.options.path:
                stream = read_hub(self.options, split, streaming=limit is not None)
            else:
                raise InputError(f"there is no file {source}")
            rows = list(islice(stream, limit))
            if not rows:
                raise InputError(f"{Path(source).name} has no rows below a header")
            return rows

    @property
    def train_size(self) -> int:
        return len(self.splits["train"])

    def held_out_size(self, split: Split) -> int:
        return len(self.splits[split])

    def problem(self, split: Split, index: int) -> Problem:
        return Problem(self.splits[split][index])

    def reset(self, seed: int) -> Question:
        return Question(self.examples[seed])

    def episode_from_row(self, row: Mapping[str, Any]) -> Question:
        """The line's own columns fix the problem, so the dataset is never read, and a prompt is optional."""
        fields = {name: value for name, value in row.items() if name != "completion"}
        options = self.options.model_copy(update={"demonstration_column": None, "group_column": None})
        prompt = options.prompt_column or PROMPT_NAMES[-1]  # the last guess, so that any other wins
        names = [*fields] if prompt.casefold() in map(str.casefold, fields) else [*fields, prompt]
        return Question(Columns(options, names).example(fields))

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        answers = [self.examples[row].answer for row in self.splits["train"] if self.examples[row].answer]
        if not answers:
            return {}

        def random(question: Question, rng: Random) -> str:
            return str(rng.choice(answers))

        def oracle(question: Question, rng: Random) -> str:
            return question.example.demonstration or question.answer or ""

        return {"random": random, "oracle": oracle}

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        """The commonest answers and, as they have the form that layers may ask for, demonstrations."""
        examples = [self.examples[problem.seed] for problem in problems]
        answers = Counter(final_answer(each.answer) for each in examples if each.answer)
        common = [answer for answer, _ in answers.most_common(COMMON_ANSWERS)]
        shown = {final_answer(each.answer or ""): each.demonstration for each in examples if each.demonstration}
        return list(dict.fromkeys([*common, *(shown[answer] for answer in common if answer in shown)]))

    def demonstrated(self) -> Sequence[int]:
        return [index for index, row in enumerate(self.splits["train"]) if self.examples[row].demonstration]

    def demonstration(self, episode: Question) -> str | None:
        return episode.example.demonstration


def _names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
