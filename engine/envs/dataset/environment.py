"""A table of prompts as an environment of one step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from random import Random
from typing import Any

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
    as_text,
    prompt_text,
)
from engine.envs.dataset.columns import PROMPT_NAMES, Columns, Example
from engine.envs.dataset.loading import (
    PREVIEW_ROWS,
    column_names,
    comparable,
    image_files,
    load,
    read_rows,
    read_sources,
    with_verls_answer,
)
from engine.envs.dataset.options import DatasetOptions
from engine.envs.dataset.pictures import IMAGE_NAMES
from engine.envs.dataset.tables import newest_revision
from engine.errors import blaming
from engine.rewards.extraction import final_answer

ROWS_SHOWN = 5
COMMON_ANSWERS = 5


def _shown(column: str, cell: Any) -> str:
    return "(image)" if column.casefold() in IMAGE_NAMES and cell and not isinstance(cell, str) else as_text(cell)


class Question(Episode):
    done = False

    def __init__(self, example: Example) -> None:
        self.example = example
        self.answer, self.columns, self.prompt_was_text = example.answer, example.row, example.prompt_was_text
        self.task = example.task

    def observe(self) -> Prompt:
        return self.example.prompt or ""

    def step(self, reply: Reply) -> Outcome:
        self.done = True
        return Outcome({}, final_answer(reply.text)[-80:])

    def picture(self, reveal: bool) -> str:
        return f"<p>Answer: {escape(as_text(self.answer))}</p>" if reveal and self.answer else ""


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
        if options.on_hub:
            with blaming("env.path"):
                return options.model_copy(update={"revision": options.revision or newest_revision(str(options.path))})
        # A held-out file is checked too, but the first file's spelling of the columns is the one kept.
        first, *_ = read_sources(options, PREVIEW_ROWS)
        return options.model_copy(update=first.columns.chosen())

    def gaps(self) -> Mapping[str, str]:
        if self.options.on_hub and not self.examples:
            return {}  # its columns are known only once it has loaded
        examples = self.examples or next(read_sources(self.options, PREVIEW_ROWS)).examples
        gaps = {}
        if not self.options.answer_column and not any(each.answer for each in examples):
            gaps["answers"] = f"Choose an answer column from: {', '.join(examples[0].row)}"
        if not self.options.demonstration_column and not any(each.demonstration for each in examples):
            gaps["demonstrations"] = "Choose a demonstration column"
        return gaps

    @classmethod
    def side_files(cls, options: DatasetOptions) -> Sequence[Path]:
        with blaming("env.image_column"):
            return image_files(options)

    def task_names(self) -> Sequence[str] | None:
        if self.options.task_column and not self.examples:
            return None
        return sorted({example.task for example in self.examples if example.task})

    def table(self) -> list[list[str]]:
        with blaming("env.path"):
            rows = read_rows(self.options, self.options.path, self.options.split, ROWS_SHOWN)
        names = column_names(rows)
        return [names, *([_shown(name, row.get(name)) for name in names] for row in rows)]

    def prepare(self, fits: Fits, quick: bool) -> list[str]:
        self.examples, self.splits, notes = load(self.options, fits, PREVIEW_ROWS if quick else None)
        return notes

    @property
    def train_size(self) -> int:
        return len(self.splits["train"])

    def held_out_size(self, split: Split) -> int:
        return len(self.splits[split])

    def problem(self, split: Split, index: int) -> Problem:
        return Problem(self.splits[split][index])

    def identities(self, problem: Problem) -> set[str]:
        """The row too, as another template or system prompt makes another prompt of it."""
        example = self.examples[problem.seed]
        row = "\t".join(sorted(map(as_text, example.row.values())))
        return {comparable(prompt_text(example.prompt or "")), comparable(row)}

    def reset(self, seed: int) -> Question:
        return Question(self.examples[seed])

    def episode_from_row(self, row: Mapping[str, Any]) -> Question:
        """The line's own columns fix the problem, so the dataset is never read, and a prompt is optional."""
        fields = {
            name: value
            for name, value in row.items()
            if name not in ("completion", self.options.image_column, *IMAGE_NAMES)
        }
        fields = with_verls_answer(fields)
        options = self.options.model_copy(
            update={"demonstration_column": None, "group_column": None, "image_column": None, "task_column": None}
        )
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
            return question.example.demonstration or as_text(question.answer)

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
