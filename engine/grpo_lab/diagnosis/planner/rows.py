"""What a table's rows say about their task: which columns matter, and what kind of answer is wanted."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any, Literal, NamedTuple

from grpo_lab.core.errors import ConfigError, blaming
from grpo_lab.core.messages import ToolChat, as_text, images_of, messages_of, prompt_text
from grpo_lab.envs.dataset.columns import Columns, column_names
from grpo_lab.envs.dataset.examples import Example
from grpo_lab.envs.dataset.loading import read_rows, read_sources
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.dataset.tables import Row
from grpo_lab.rewards.json_text import load_json
from grpo_lab.rewards.overlap import labels_of

ROWS_READ = 20_000  # a file that is sorted by label shows few labels in its first rows
IMAGE_ROWS_READ = 200
MOST = 0.9  # of the answers, for them to be of one kind
ROWS_A_LABEL = 4  # on average, at least
LABEL_WORDS = 8
NUMBERED_LABELS = 20  # more distinct numbers than this are quantities, unless the column's name says otherwise
LABEL_COLUMN = re.compile(r"label|class|categor|intent", re.IGNORECASE)
ASKING_COLUMN = re.compile(r"prompt|instruction|messages|conversation", re.IGNORECASE)
SERIAL_COLUMN = re.compile(r"(?i:(^|[\W_])(id|idx|index|uid|uuid|url|date|time|timestamp)($|[\W_]))|[a-z]I[dD]$")
NUMBER = re.compile(r"[-+−]?[$€£]?\d[\d,]*(\.\d+)?(/\d+)?%?")
LATEX = re.compile(r"\\(frac|dfrac|sqrt|pi)\b")
WORKED = re.compile(r"(^|\n)#### ?\S|\\boxed\{")
Kind = Literal["labels", "label_sets", "numbers", "worked_numbers", "options", "json", "tool_calls", "text"]


class RowFacts(NamedTuple):
    options: DatasetOptions  # with the columns filled in
    rows: int
    kind: Kind | None  # None if there are no answers
    labels: int  # how many there are, for labels and sets of them
    has_demonstrations: bool
    has_instruction: bool
    has_images: bool
    is_latin: bool
    longest_reply: int  # in bytes


def study_rows(options: DatasetOptions) -> RowFacts:
    source = next(read_sources(options, IMAGE_ROWS_READ))
    has_images = any(images_of(each.prompt) for each in source.examples if each.prompt)
    if not has_images:
        source = next(read_sources(options, ROWS_READ))
    options = options.model_copy(update=source.chosen)
    examples = [each for each in source.examples if each.prompt]
    answered = [each for each in examples if each.answer is not None]
    kind, labels = _kind_of(answered, options) if answered else (None, 0)
    letters = re.findall(r"[^\W\d_]", " ".join(prompt_text(each.prompt or "")[:200] for each in examples[:500]))
    replies = [each.demonstration or as_text(each.answer) for each in examples]
    return RowFacts(
        options=options,
        rows=len(examples),
        kind=kind,
        labels=labels,
        has_demonstrations=any(each.demonstration for each in examples),
        has_instruction=_has_instruction(examples, options),
        has_images=has_images,
        is_latin=sum(letter < "\u0250" for letter in letters) >= len(letters) / 2,
        longest_reply=max((len(reply.encode(errors="replace")) for reply in replies), default=0),
    )


def columns_by_content(options: DatasetOptions, needs_answer: bool) -> dict[str, str]:
    """Settings for the columns that no usual name gives away, where the cells leave only one choice."""
    with blaming("env.path"):
        rows = read_rows(options, options.path, options.split, IMAGE_ROWS_READ)
        if not any(isinstance(cell, dict | bytes) for cell in rows[0].values()):  # which may be images
            rows = read_rows(options, options.path, options.split, ROWS_READ)
    useful = [name for name in column_names(rows) if _says_something(name, rows)]
    found = {}
    try:
        columns = Columns(options, rows)
    except ConfigError as error:
        texts = [name for name in useful if name != options.answer_column and _is_running_text(name, rows)]
        is_a_pair = needs_answer and not options.answer_column and len(texts) == len(useful) == 2
        if options.prompt_column or "env.prompt_column" not in error.problems or not (len(texts) == 1 or is_a_pair):
            raise
        found["env.prompt_column"] = texts[0]
        columns = Columns(options.model_copy(update={"prompt_column": texts[0]}), rows)
    if needs_answer and not (options.answer_column or columns.answer):
        others = [name for name in useful if name not in (*columns.seen, columns.demonstration, columns.group)]
        is_chat = isinstance(rows[0].get(columns.prompt or ""), list)  # whose closing turn is the answer
        if len(others) == 1 and not is_chat and not columns.choices:
            columns.ask_what_is_unclear()
            found["env.answer_column"] = others[0]
    return found


def _says_something(name: str, rows: Sequence[Row]) -> bool:
    """Not a serial number, a date, or the same in every row."""
    cells = [as_text(row.get(name)) for row in rows]
    if SERIAL_COLUMN.search(name) and not LABEL_COLUMN.search(name):
        return False
    counts_rows = cells in ([str(n) for n in range(len(cells))], [str(n + 1) for n in range(len(cells))])
    are_dates = all(re.match(r"\d{4}-\d\d-\d\d", cell) for cell in cells if cell)
    return len(set(cells) - {""}) > 1 and not counts_rows and not (are_dates and len(rows[0]) > 2)


def _is_running_text(name: str, rows: Sequence[Row]) -> bool:
    cells = [row[name] for row in rows if isinstance(row.get(name), str) and row[name].strip()]
    if len(set(cells)) < len(rows) / 2 or sum(map(_is_json, cells)) > len(cells) / 2:
        return False
    return median(len(cell.encode(errors="replace")) for cell in cells) >= 12


def _kind_of(examples: Sequence[Example], options: DatasetOptions) -> tuple[Kind, int]:
    answers = [each.answer for each in examples if each.answer is not None]
    texts = [as_text(answer) for answer in answers]

    def most(marks: Sequence[Any]) -> bool:
        return sum(map(bool, marks)) >= MOST * len(marks)

    if most([each.choices for each in examples]):
        return "options", 0
    if options.tools or most([isinstance(each.prompt, ToolChat) for each in examples]):
        return ("tool_calls", 0) if any(map(_is_json, answers)) else ("text", 0)
    if most([_is_json(answer) for answer in answers]):
        return "json", 0
    if most([WORKED.search(text) for text in texts]):
        return "worked_numbers", 0

    distinct = set(map(str.casefold, texts))
    repeats = len(texts) >= ROWS_A_LABEL * len(distinct)
    if most([NUMBER.fullmatch(text) or LATEX.search(text) for text in texts]):
        are_labels = len(distinct) <= NUMBERED_LABELS or LABEL_COLUMN.search(options.answer_column or "")
        return ("labels", len(distinct)) if repeats and are_labels else ("numbers", 0)
    sets = [[label.casefold() for label in labels_of(answer)] for answer in answers]
    if _are_sets_of_labels(sets):
        return "label_sets", len({label for each in sets for label in each})
    if repeats and most([len(text.split()) <= LABEL_WORDS for text in texts]):
        return "labels", len(distinct)
    return "text", 0


def _are_sets_of_labels(sets: Sequence[list[str]]) -> bool:
    """Labels recur, and in different company. A name with a comma in it, or a list of aliases, always has the same."""
    uses = Counter(label for each in sets for label in each)
    if not uses or uses.total() < ROWS_A_LABEL * len(uses) or max(len(label.split()) for label in uses) > LABEL_WORDS:
        return False
    company = Counter(label for each in set(map(frozenset, sets)) for label in each)
    return sum(count > 1 for count in company.values()) >= len(company) / 2


def _is_json(answer: Any) -> bool:
    """An object, or a list that holds some. A list of texts is of labels or of accepted answers."""
    if isinstance(answer, str) and answer.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            answer = load_json(answer)
    if isinstance(answer, list):
        return any(isinstance(each, dict | list) for each in answer)
    return isinstance(answer, dict)


def _has_instruction(examples: Sequence[Example], options: DatasetOptions) -> bool:
    if options.prompt_template or options.raw_prompt or ASKING_COLUMN.search(options.prompt_column or ""):
        return True
    return any(messages_of(each.prompt or "")[0]["role"] == "system" for each in examples)
