"""A table of prompts as an environment of one step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from html import escape
from pathlib import Path
from random import Random
from typing import Any

from grpo_lab.core.errors import InputError, blaming
from grpo_lab.core.messages import Prompt, Reply, ToolChat, as_text
from grpo_lab.envs.contract import Episode, Layer, Outcome, Problem, ScriptedPolicy, Split
from grpo_lab.envs.dataset.columns import PROMPT_NAMES, Columns, column_names
from grpo_lab.envs.dataset.examples import Example, ExampleReader, with_nested_columns
from grpo_lab.envs.dataset.loading import PREVIEW_ROWS, Source, load, read_rows, read_sources, side_files
from grpo_lab.envs.dataset.options import NONE, DatasetOptions
from grpo_lab.envs.dataset.pictures import IMAGE_NAMES
from grpo_lab.envs.dataset.splitting import twin_key
from grpo_lab.envs.dataset.tables import newest_revision
from grpo_lab.envs.registered import KnownAnswer, LoadContext, RegisteredEnvironment
from grpo_lab.rewards.extraction import final_answer

ROWS_SHOWN = 5
COMMON_ANSWERS = 5


def _shown(column: str, cell: Any) -> str:
    return "(image)" if column.casefold() in IMAGE_NAMES and cell and not isinstance(cell, str) else as_text(cell)


class Question(Episode):
    done = False

    def __init__(self, example: Example) -> None:
        self.example = example
        self.answer, self.columns = example.answer, example.row
        self.task, self.choices = example.task, example.choices

    def observe(self) -> Prompt:
        return self.example.prompt or ""

    def step(self, reply: Reply) -> Outcome:
        self.done = True
        return Outcome({}, final_answer(reply.text)[-80:])

    def picture(self, reveal: bool) -> str:
        return f"<p>Answer: {escape(as_text(self.answer))}</p>" if reveal and self.answer is not None else ""


class Dataset(RegisteredEnvironment):
    Options = DatasetOptions
    options: DatasetOptions
    description = "Your own prompts, from a file or the Hub."
    reply_hint = "Your answer to the prompt."

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        self.examples: list[Example] = []
        self.splits: dict[Split, list[int]] = {}
        self.context = LoadContext()
        self._has_demonstrations = False

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {}

    def resolved_options(self) -> DatasetOptions:
        options = self.options
        if options.on_hub:
            with blaming("env.path"):
                return options.model_copy(update={"revision": options.revision or newest_revision(str(options.path))})
        # A held-out file is checked too, but the first file's spelling of the columns is the one kept.
        return options.model_copy(update=self._first_rows[0].chosen)

    @cached_property
    def _first_rows(self) -> list[Source]:
        return list(read_sources(self.options, PREVIEW_ROWS))

    def _known_examples(self) -> list[Example]:
        """Before `prepare`, a file's first rows. A Hub dataset's are known only once it has loaded."""
        if self.examples or self.options.on_hub:
            return self.examples
        return [example for source in self._first_rows for example in source.examples]

    def answers(self) -> Sequence[KnownAnswer]:
        asked = (each for each in self._known_examples() if each.prompt is not None)
        return [KnownAnswer(each.place, each.answer, each.choices) for each in asked if each.answer is not None]

    def why_no_answers(self) -> str | None:
        examples = self._known_examples()
        if not examples or any(each.answer is not None for each in examples):
            return None
        column = self.options.answer_column
        if not column or column == NONE:
            return f"Choose an answer column from: {', '.join(examples[0].row)}"
        return None if self._has_unread_rows() else f"The column {column} is empty"

    def why_no_demonstrations(self) -> str | None:
        examples = self._known_examples()
        if not examples or any(each.demonstration or each.answer is not None for each in examples):
            return None
        if (self.options.demonstration_column or self.options.answer_column) and self._has_unread_rows():
            return None
        return "Choose a demonstration column or an answer column"

    def _has_unread_rows(self) -> bool:
        """A column that is empty in the first rows may be filled further down."""
        return not self.examples and len(self._known_examples()) >= PREVIEW_ROWS

    @classmethod
    def side_files(cls, options: DatasetOptions) -> Sequence[Path]:
        with blaming("env.image_column"):
            return side_files(options)

    def task_names(self) -> Sequence[str] | None:
        if self.options.task_column and not self.examples:
            return None
        return sorted({example.task for example in self.examples if example.task})

    def table(self) -> list[list[str]]:
        with blaming("env.path"):
            rows = read_rows(self.options, self.options.path, self.options.split, ROWS_SHOWN)
        names = column_names(rows)
        table = [names]
        for row in rows:
            table.append([_shown(name, row.get(name)) for name in names])
        return table

    def load(self, context: LoadContext) -> list[str]:
        self.context = context
        limit = PREVIEW_ROWS if context.quick else None
        self.examples, self.splits, notes = load(self.options, context.fits, limit)
        self._has_demonstrations = any(example.demonstration for example in self.examples)
        return notes

    @property
    def train_size(self) -> int:
        return len(self.splits["train"])

    def held_out_size(self, split: Split) -> int:
        return len(self.splits[split])

    def problem(self, split: Split, index: int) -> Problem:
        return Problem(self.splits[split][index])

    def identities(self, problem: Problem) -> set[str]:
        """The row too, as other columns make another question of it."""
        example = self.examples[problem.seed]
        row = "\t".join(sorted(map(as_text, example.row.values())))
        return {twin_key(example.question), twin_key(row)}

    def reset(self, seed: int) -> Question:
        return Question(self.examples[seed])

    def prompt_was_text(self, episode: Question) -> bool:
        return episode.example.prompt_was_text

    def episode_from_row(self, row: Mapping[str, Any]) -> Question:
        """The line's own columns fix the problem, and it needs only those that its layers read."""
        unread = ("completion", self.options.image_column, *IMAGE_NAMES)
        fields = with_nested_columns({name: value for name, value in row.items() if name not in unread})
        unused = ("demonstration_column", "group_column", "task_column", "context_columns", "system_column")
        options = self.options.model_copy(update=dict.fromkeys(unused) | {"image_column": NONE})
        prompt = options.prompt_column or PROMPT_NAMES[-1]  # the last guess, so that any other wins
        padded = fields if prompt.casefold() in map(str.casefold, fields) else fields | {prompt: ""}
        columns = Columns(options, [padded])
        if columns.choices and options.answer_format == "auto":
            columns.answer_formats = self._answer_formats or columns.answer_formats
        return Question(ExampleReader(columns, [padded]).read(fields))

    @cached_property
    def _answer_formats(self) -> list[str]:
        """One row cannot show whether its answer counts options from 0 or from 1, but the data can."""
        with suppress(InputError):
            rows = read_rows(self.options, self.options.path, self.options.split, PREVIEW_ROWS)
            columns = Columns(self.options, rows)
            return columns.answer_formats if columns.choices else []
        return []

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        answered = [self.examples[row] for row in self.splits["train"] if self.examples[row].answer is not None]
        if not answered:
            return {}

        def random(question: Question, rng: Random) -> str:
            return self._right_reply(rng.choice(answered))

        def oracle(question: Question, rng: Random) -> str:
            return question.example.demonstration or self._right_reply(question.example)

        return {"random": random, "oracle": oracle}

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        """The commonest answers and, as they have the form that layers may ask for, demonstrations."""
        examples = [self.examples[problem.seed] for problem in problems]
        replies = [final_answer(self._right_reply(each)) for each in examples]
        common = [reply for reply, _ in Counter(filter(None, replies)).most_common(COMMON_ANSWERS)]
        shown = {reply: each.demonstration for reply, each in zip(replies, examples, strict=True) if each.demonstration}
        return list(dict.fromkeys([*common, *(shown[reply] for reply in common if reply in shown)]))

    def _right_reply(self, example: Example) -> str:
        tools = example.prompt.tools if isinstance(example.prompt, ToolChat) else self.options.tools or ()
        return "" if example.answer is None else self.context.write_answer(example.answer, tools)

    def demonstrated(self) -> Sequence[int]:
        return [index for index, row in enumerate(self.splits["train"]) if self._demonstration(self.examples[row])]

    def demonstration(self, episode: Question) -> str | None:
        return self._demonstration(episode.example)

    def _demonstration(self, example: Example) -> str | None:
        """Where no row has one, the answers serve."""
        return example.demonstration if self._has_demonstrations else self._right_reply(example) or None
