"""Which columns mean what: given, guessed from the rows, or asked about where a guess could drop part of a question."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from statistics import median
from typing import Any

from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.core.messages import as_text, prompt_text
from grpo_lab.core.settings import suggest
from grpo_lab.envs.dataset import choices
from grpo_lab.envs.dataset.conversations import read_history, read_messages, read_tools
from grpo_lab.envs.dataset.options import NONE, DatasetOptions
from grpo_lab.envs.dataset.pictures import IMAGE_NAMES
from grpo_lab.envs.dataset.tables import Row

ROWS_SAMPLED = 200
# The likeliest first. Case, spaces and underscores do not count.
PROMPT_NAMES = (
    *("prompt", "messages", "question", "problem", "instruction", "query", "input", "text"),
    *("conversations", "conversation", "question_stem", "problem_statement", "inputs", "sentence", "ctx", "goal"),
)
ANSWER_NAMES = (
    *("answer", "ground_truth", "final_answer", "expected_answer", "correct_answer", "answer_key", "answers"),
    *("golden_answers", "target", "label", "solution", "expected", "output", "response", "completion"),
    *("expected_output", "targets", "gold", "ideal", "answer_index", "answer_idx", "correct", "cop"),
)
CLASS_NAMES = ("category", "class", "intent", "sentiment")  # the answer, beside a text that asks nothing itself
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
TOOLS_NAMES = ("tools", "functions", "function")
# Words in the name of a column that may be part of the question, and of one that is not.
CONTEXT_WORDS = {
    *("prompt", "question", "problem", "instruction", "instructions", "query", "input", "inputs", "text"),
    *("context", "contexts", "passage", "passages", "body", "article", "document", "documents", "story", "content"),
    *("paragraph", "paragraphs", "table", "schema", "premise", "hypothesis", "sentence", "background", "scenario"),
    *("evidence", "support", "abstract", "dialogue", "transcript", "description", "choices", "options", "history"),
    *("prefix", "system"),
}
ASIDE_WORDS = {
    *("id", "ids", "idx", "url", "type", "name", "length", "count", "tokens", "language", "original"),
    *("answer", "answers", "solution", "solutions", "output", "response", "responses", "completion", "target"),
    *("explanation", "rationale", "reasoning", "cot", "thinking", "chosen", "rejected", "label", "demonstration"),
    *("test", "tests", "meta", "metadata", "info", "reward"),
}
TAG_CHARACTERS = 15  # up to this, a cell is a tag such as a topic
PASSAGE_CHARACTERS = 200  # past this, it is a passage, whatever its column is called
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w -]*\})\}|\{([^\W\d][\w -]*)\}")  # {{kept as text}} or {column}


def known_names(options: DatasetOptions) -> set[str]:
    """In lower case, for finding a table's header."""
    given = [options.prompt_column, options.answer_column, options.demonstration_column, options.group_column]
    names = {*PROMPT_NAMES, *ANSWER_NAMES[:-4]} - {"goal", "gold", "ideal"}  # a cell may well hold one of the rest
    return names | {name.strip().casefold() for name in (*given, *_placeholders(options)) if name and name != NONE}


def column_names(rows: Iterable[Row]) -> list[str]:
    names: dict[str, Any] = {}
    for row in rows:
        names |= row
    return list(names)


class Columns:
    def __init__(self, options: DatasetOptions, rows: Sequence[Row]) -> None:
        self.options, self.names = options, column_names(rows)
        self._rows = rows
        self._by_plain = {_plain(name): name for name in reversed(self.names)}
        self._taken: list[str] = []

        self.in_template = {name: self._find("prompt_template", name) for name in _placeholders(options)}
        self._taken += self.in_template.values()
        self.prompt = None if options.prompt_template else self._choose("prompt_column", PROMPT_NAMES)
        if options.prompt_template and not self.in_template:
            raise ConfigError({"env.prompt_template": "names no {column}, so every prompt would be the same"})
        if self.prompt is None and not options.prompt_template:
            raise ConfigError({"env.prompt_column": f"cannot be guessed. Choose from: {', '.join(self.names)}."})
        self.context = self._context_columns()
        is_plain_text = _plain(self.prompt or "") in ("text", "sentence")
        self.answer = self._choose("answer_column", ANSWER_NAMES + CLASS_NAMES if is_plain_text else ANSWER_NAMES)
        self._refuse_answer_in_prompt()
        self.demonstration = self._choose("demonstration_column", ["demonstration"])
        self.group = self._choose("group_column", [])
        self.task = self._choose("task_column", [])
        self.image = self._choose("image_column", IMAGE_NAMES)

        is_chat = not options.raw_prompt
        self.system = self._choose("system_column", SYSTEM_NAMES if is_chat else [])
        self.tools = self._guess(TOOLS_NAMES, holding=read_tools)
        self.history = self._guess(["history"] if is_chat else [], holding=read_history)
        self.choices = self._choices_columns()
        self.answer_formats = self._answer_formats()
        if not self.answer_formats and not options.choices_columns:
            self.choices = []  # the answers are not among them, so they were no options

    @property
    def seen(self) -> list[str]:
        """By the model."""
        used = {self.prompt, self.image, self.system, self.tools, self.history}
        used.update(self.in_template.values(), self.context, self.choices)
        return [name for name in self.names if name in used]

    def chosen(self) -> dict[str, Any]:
        """As options. What is turned off stays so."""
        found = {
            "prompt_column": self.prompt,
            "answer_column": self.answer,
            "demonstration_column": self.demonstration,
            "group_column": self.group,
            "image_column": self.image,
            "task_column": self.task,
            "system_column": self.system,
            "context_columns": ", ".join(self.context),
            "choices_columns": ", ".join(self.choices),
        }
        if self.choices and self.answer and self.answer_formats:
            found["answer_format"] = self.answer_formats[0]
        return {option: value or getattr(self.options, option) for option, value in found.items()}

    def describe(self) -> str:
        unseen = [name for name in self.names if name not in (*self.seen, self.answer)]
        sentences = [f"The model sees: {', '.join(self.seen)}."]
        if self.answer:
            sentences.append(f"The answer is in: {self.answer}.")
        if unseen:
            sentences.append(f"It does not see: {', '.join(unseen)}.")
        if self.hides_answer_column:
            sentences.append(f"Reward functions get {self.answer} as `answer`, and not the column of that name.")
        return " ".join(sentences)

    @property
    def hides_answer_column(self) -> bool:
        return "answer" in self.names and self.answer not in (None, "answer")

    def ask_what_is_unclear(self, has_more_rows: bool = False) -> None:
        if len(self.answer_formats) > 1:
            problem = f"{self.answer} can be read in several ways. Choose from: {', '.join(self.answer_formats)}."
            raise ConfigError({"env.answer_format": problem})
        options = self.options
        if options.prompt_column or options.prompt_template or options.context_columns:
            return  # the person has said what the question is
        unused = [name for name in self.names if name not in (*self._taken, *self.seen)]
        doubtful = [name for name in unused if self._may_be_context(name, has_more_rows)]
        if doubtful:
            problem = (
                f"{', '.join(doubtful)} may be part of the question, beside {self.prompt}. "
                f'To send that too, set this to "{", ".join([*self.context, *doubtful])}". '
                f'To leave it out, set this to "{", ".join(self.context) or NONE}".'
            )
            raise ConfigError({"env.context_columns": problem})

    def options_of(self, row: Row) -> choices.Options | None:
        cells = [row.get(name) for name in self.choices]
        if not cells:
            return None
        if not choices.WRONG_OPTION_COLUMN.fullmatch(_plain(self.choices[0])):
            return choices.read_options(cells)
        answer, wrong = as_text(row.get(self.answer or "")), [text for text in map(as_text, cells) if text]
        return choices.shuffled([answer, *wrong], right=0) if answer and wrong else None

    def _context_columns(self) -> list[str]:
        if self.options.context_columns:
            return self._find_all("context_columns")
        is_alpaca = _plain(self.prompt or "") == "instruction" and _plain(self.options.answer_column or "") != "input"
        name = self._guess(["input"] if is_alpaca else [])
        return [name] if name else []

    def _choices_columns(self) -> list[str]:
        if self.options.choices_columns:
            return self._find_all("choices_columns")
        elsewhere = set(self._taken) - set(self.in_template.values())
        names = choices.guess_columns({plain: name for plain, name in self._by_plain.items() if name not in elsewhere})
        if len(names) > 1 and (not self.answer or set(names) & set(self.in_template.values())):
            return []  # a and b may be anything, and a template that places them has its own way to label them
        self.choices = names
        return names if names and any(map(self._readable_options, self._rows_with(names[0]))) else []

    def _readable_options(self, row: Row) -> choices.Options | None:
        try:
            return self.options_of(row)
        except InputError:  # reading the row will say so, with its number
            return None

    def _answer_formats(self) -> list[str]:
        """Of answers to multiple choice: more than one if that is unclear."""
        if self.options.answer_format != "auto":
            return [self.options.answer_format]
        answered = []
        for row in self._rows if self.choices and self.answer else ():
            options, answer = self._readable_options(row), row.get(str(self.answer))
            if options and options.right is None and as_text(answer) not in ("", "-1"):
                answered.append((answer, options))
        return choices.fitting_formats(answered) if answered else ["label"]

    def _refuse_answer_in_prompt(self) -> None:
        boxed = re.search(r"\\boxed\{(\w+)\}", self.options.prompt_template or "")
        if self.answer in self.in_template.values() or (boxed and boxed[1].casefold() in ANSWER_NAMES):
            name = boxed[1] if boxed else self.answer
            problem = (
                f"would show the model the answer. To keep the braces as text, write {{{{{name}}}}}. "
                f"If the task has no answer, set env.answer_column to {NONE}."
            )
            raise ConfigError({"env.prompt_template": problem})
        if self.answer and self.answer in (self.prompt, *self.context):
            raise ConfigError({"env.answer_column": f"{self.answer} is in the prompt, so the model would see it"})

    def _may_be_context(self, name: str, has_more_rows: bool) -> bool:
        words = set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
        if words & ASIDE_WORDS:
            return False
        is_named_so = (bool(words) and words <= CONTEXT_WORDS) or name in choices.guess_columns(self._by_plain)
        filled = self._rows_with(name)
        if not filled:
            return is_named_so and has_more_rows
        new_texts, questions = [], []
        for row in filled:
            cell, question = row[name], _readable(row.get(self.prompt or ""))
            text = _readable(cell) if isinstance(cell, str | list | dict) else ""
            # A copy of the question, or a whole made from it, adds nothing that is safe to send.
            if text and text not in question and (not question or question not in text):
                new_texts.append(text)
                questions.append(question)
        if not new_texts or is_named_so:
            return bool(new_texts)
        length = median(map(len, new_texts))
        if words & CONTEXT_WORDS:
            return length > TAG_CHARACTERS
        return length > max(PASSAGE_CHARACTERS, median(map(len, questions)))

    def _rows_with(self, name: str) -> list[Row]:
        """A sample of those in which this column is filled, which may be few."""
        filled = (row for row in self._rows if row.get(name) not in (None, "", [], {}))
        return list(islice(filled, ROWS_SAMPLED))

    def _choose(self, option: str, guesses: Sequence[str]) -> str | None:
        given = getattr(self.options, option)
        if given == NONE and NONE not in self.names:
            return None
        if not given:
            return self._guess(guesses, holding=as_text) or self._guess(guesses)  # one that is filled comes first
        self._taken.append(self._find(option, given))
        return self._taken[-1]

    def _guess(self, guesses: Iterable[str], holding: Callable[[Any], object] | None = None) -> str | None:
        """The first of these columns that has no other use, and that `holding` can read."""
        given = {_plain(name or "") for name in (self.options.answer_column, self.options.demonstration_column)}
        for guess in map(_plain, guesses):
            name = self._by_plain.get(guess)
            if name is None or name in self._taken:
                continue
            if guess in given and guess not in map(_plain, ANSWER_NAMES):
                continue
            if holding is None or any(holding(row[name]) for row in self._rows_with(name)):
                self._taken.append(name)
                return name
        return None

    def _find_all(self, option: str) -> list[str]:
        given = getattr(self.options, option)
        if given == NONE:
            return []
        names = [given] if given in self.names else [name for name in given.split(",") if name.strip()]
        found = [self._find(option, name.strip()) for name in names]
        self._taken += found
        return found

    def _find(self, option: str, name: str) -> str:
        if name in self.names:
            return name
        if _plain(name) not in self._by_plain:
            raise ConfigError({f"env.{option}": f"there is no column {name!r}. {suggest(name, self.names)}"})
        return self._by_plain[_plain(name)]


def _placeholders(options: DatasetOptions) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(options.prompt_template or "") if name]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _readable(cell: Any) -> str:
    try:
        messages = read_messages(cell)
    except InputError:
        messages = None
    return " ".join((prompt_text(messages) if messages else as_text(cell)).split())
