"""Turning a row into its one typed form, which is all that training, evaluation and the layers see of it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Answer, Message, Prompt, ToolChat, as_text, images_of, left_open, prompt_text
from grpo_lab.envs.dataset.choices import LETTERS, Options, right_option
from grpo_lab.envs.dataset.columns import PLACEHOLDER, Columns
from grpo_lab.envs.dataset.conversations import read_history, read_messages, read_tools
from grpo_lab.envs.dataset.options import NONE
from grpo_lab.envs.dataset.pictures import entries_of, file_named, image_of, with_images, with_own_images
from grpo_lab.envs.dataset.tables import Row

ROWS_THAT_SHOW_A_PREFILL = 5
OPEN_TAG = re.compile(r"<\w+>\s*\Z")


class Example(NamedTuple):
    prompt: Prompt | None  # None if it is empty
    answer: Answer | None
    demonstration: str | None
    row: Mapping[str, Any]  # for reward functions and slices
    prompt_was_text: bool
    task: str | None = None
    choices: Sequence[str] = ()
    question: str = ""  # the row's own part of the prompt, which decides its side of the split
    group: str = ""  # rows that share it stay on one side
    place: str = ""  # for errors, like "row 7"


def unnested(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        paragraphs = row.get("paragraphs")
        if isinstance(paragraphs, list) and all(isinstance(each, dict) and "qas" in each for each in paragraphs):
            for paragraph in paragraphs:  # SQuAD's own layout: an article's paragraphs, each with its questions
                for question in paragraph["qas"]:
                    yield {"title": row.get("title"), "context": paragraph.get("context"), **question}
        else:
            yield with_nested_columns(row)


def with_nested_columns(row: Row) -> Row:
    """Where a published layout keeps the answer or the options inside another column."""
    judge, question = row.get("reward_model"), row.get("question")
    if isinstance(judge, dict) and "ground_truth" in judge:  # verl
        row = {"ground_truth": judge["ground_truth"], **row}
    if isinstance(question, dict) and "stem" in question:  # ARC, OpenBookQA, CommonsenseQA
        row = {**question, **row, "question": question["stem"]}
        del row["stem"]
    return row


class ExampleReader:
    def __init__(self, columns: Columns, rows: Sequence[Row], folder: Path | None = None) -> None:
        """`folder` is the data's own, where its images are."""
        self.columns, self.options, self.folder = columns, columns.options, folder
        self.closing_turn = self.options.closing_turn
        if self.closing_turn == "auto" and self._closing_turns_are_one_opening(rows):
            self.closing_turn = "prefill"

    def read(self, row: Row, place: str = "") -> Example:
        columns = self.columns
        options = columns.options_of(row)
        answer = _read_answer(row.get(columns.answer or ""))
        demonstration = _read_demonstration(row.get(columns.demonstration or ""))
        if options:
            answer = self._right_letter(answer, options)

        messages = read_messages(row.get(columns.prompt)) if columns.prompt else None
        was_text = messages is None
        if messages is None:
            messages = [{"role": "user", "content": self._question_text(row, options)}]
        prefill = self.options.prefill
        if messages and messages[-1]["role"] == "assistant":
            closing = messages.pop()
            if self._is_prefill(closing):
                prefill = closing["content"]
            else:  # a finished conversation: its last turn is not for the model to see
                demonstration = demonstration or _read_demonstration([closing])
                if answer is None and self.options.answer_column != NONE:
                    answer = _read_answer([closing])

        if prefill and demonstration and demonstration.startswith(prefill):
            demonstration = left_open(prefill) + demonstration.removeprefix(prefill)

        is_empty = not any(message["content"] for message in messages if message["role"] != "system")
        messages = self._with_other_columns(messages, row, options)
        messages, row = self._with_images(messages, row)
        if columns.hides_answer_column:
            row = {name: cell for name, cell in row.items() if name != "answer"}
        if is_empty and not any(isinstance(message["content"], list) for message in messages):
            return Example(None, answer, demonstration, row, was_text)
        return Example(
            prompt=self._prompt(messages, row, prefill, was_text),
            answer=answer,
            demonstration=demonstration,
            row=row,
            prompt_was_text=was_text,
            task=as_text(row.get(columns.task or "")) or None,
            choices=options.texts if options else (),
            question=self._own_text(messages, row, options),
            group=as_text(row.get(columns.group or "")) or " ".join(map(str, images_of(messages))),
            place=place,
        )

    def image_files(self, row: Row) -> list[Path]:
        """That the row names, in its image column or in its messages."""
        entries = entries_of(row.get(self.columns.image or ""))
        messages = read_messages(row.get(self.columns.prompt or "")) if self.options.image_column != NONE else None
        for message in messages or []:
            if isinstance(message["content"], list):
                entries += entries_of([part.get("image") for part in message["content"]])
        files = [file_named(entry, self.folder) for entry in entries]
        return [file for file in files if file]

    def _question_text(self, row: Row, options: Options | None) -> str:
        """A template gives none if every cell that it names is empty."""
        if self.columns.prompt:
            cell = row.get(self.columns.prompt)
            if isinstance(cell, list) and len(cell) <= 1:
                return "".join(map(as_text, cell))
            return as_text(cell)
        cells = self._template_cells(row, options)
        filled = PLACEHOLDER.sub(lambda match: match[1] or cells[match[2]], self.options.prompt_template or "")
        return filled if any(cells.values()) else ""

    def _template_cells(self, row: Row, options: Options | None) -> dict[str, str]:
        cells = {}
        for name, column in self.columns.in_template.items():
            cells[name] = as_text(row.get(column))
            if options and [column] == self.columns.choices:
                cells[name] = options.lettered()
        return cells

    def _with_other_columns(self, messages: list[Message], row: Row, options: Options | None) -> list[Message]:
        columns = self.columns
        asking = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if asking and (columns.context or options):
            before: list[str] = []
            after: list[str] = []
            for name in columns.context:
                text = _context_text(row.get(name))
                if text:
                    label = f"{name}: " if len(columns.context) > 1 else ""
                    (after if name.casefold() == "input" else before).append(label + text)
            if options and not options.are_listed_in(prompt_text([asking])):
                after.append(options.lettered())
            asking["content"] = _surrounded(asking["content"], before, after)
        if columns.history:
            opening = messages[:1] if messages and messages[0]["role"] == "system" else []
            messages = [*opening, *read_history(row.get(columns.history)), *messages[len(opening) :]]
        if columns.system and (text := as_text(row.get(columns.system))):
            messages = _with_system(messages, text)
        return messages

    def _with_images(self, messages: list[Message], row: Row) -> tuple[list[Message], Row]:
        column = self.columns.image
        if column and (images := [image_of(entry, self.folder) for entry in entries_of(row.get(column))]):
            return with_images(messages, images), {**row, column: " ".join(map(str, images))}
        return with_own_images(messages, self.folder, ignore=self.options.image_column == NONE), row

    def _prompt(self, messages: list[Message], row: Row, prefill: str | None, was_text: bool) -> Prompt:
        if was_text and self.options.raw_prompt and isinstance(messages[-1]["content"], str):
            return prompt_text(messages) + (prefill or "")
        if self.options.system_prompt:
            messages = _with_system(messages, self.options.system_prompt)
        if prefill:
            messages = [*messages, {"role": "assistant", "content": prefill, "prefill": True}]
        tools = read_tools(row.get(self.columns.tools)) if self.columns.tools else None
        return ToolChat(messages, tools) if tools else messages

    def _own_text(self, messages: list[Message], row: Row, options: Options | None) -> str:
        """Without the settings' words, so that rewording a template or a system prompt moves no row."""
        if self.columns.prompt or isinstance(messages[-1]["content"], list):
            return prompt_text(messages)
        cells = self._template_cells(row, options)
        texts = [cells[name] for name in sorted(cells, key=str.casefold)]
        texts += [as_text(row.get(name)) for name in self.columns.context]
        if options and options.lettered() not in texts:
            texts.append(options.lettered())
        return "\n\n".join([*(prompt_text([message]) for message in messages[:-1]), *texts])

    def _right_letter(self, answer: Answer | None, options: Options) -> str | None:
        if options.right is not None:
            return LETTERS[options.right]
        formats = self.columns.answer_formats
        place = right_option(answer, options, formats[0]) if formats else None
        if place is not None:
            return LETTERS[place]
        if answer is None or as_text(answer) == "-1":  # which is how test sets hide their answers
            return None
        raise InputError(
            f"the answer {as_text(answer)[:80]!r} is none of its {len(options.texts)} options. Mend it, or set "
            f"env.answer_format, or set env.choices_columns to {NONE} if this is no multiple choice."
        )

    def _is_prefill(self, closing: Message) -> bool:
        if not isinstance(closing["content"], str) or "tool_calls" in closing:
            return False
        if self.closing_turn != "auto":
            return self.closing_turn == "prefill"
        is_marked = any(closing.get(key) is True for key in ("prefill", "prefix", "partial"))
        return is_marked or bool(OPEN_TAG.search(closing["content"]))

    def _closing_turns_are_one_opening(self, rows: Sequence[Row]) -> bool:
        """Every conversation ends in the same words, whatever its answer."""
        prompt, answer = self.columns.prompt, self.columns.answer
        if not (prompt and answer) or len(rows) < ROWS_THAT_SHOW_A_PREFILL:
            return False
        endings = set()
        for row in rows:
            try:
                closing = (read_messages(row.get(prompt)) or [{}])[-1]
            except InputError:  # reading the row will say so, with its number
                continue
            endings.add(as_text(closing.get("content")))
            if closing.get("role") != "assistant" or len(endings) > 1:
                return False
        return len({as_text(row.get(answer)) for row in rows}) > 1


def _read_answer(cell: Any) -> Answer | None:
    if isinstance(cell, dict):
        if "answer_start" in cell and isinstance(cell.get("text"), list):  # SQuAD
            return _accepted(cell["text"])
        if "value" in cell and isinstance(cell.get("aliases"), list):  # TriviaQA
            return _accepted([cell["value"], *cell["aliases"]])
        return cell
    if isinstance(cell, list):
        if cell and all(isinstance(each, dict) and {"answer_start", "text"} <= each.keys() for each in cell):
            return _accepted([each["text"] for each in cell])
        reply = _assistants_reply(cell)
        if reply is None:
            return cell
        return [call["function"] for call in reply.get("tool_calls", [])] or prompt_text([reply]).strip() or None
    if not as_text(cell):
        return None
    if type(cell) is not str and isinstance(cell, str | int | float):  # a class label is a str, and keeps its number
        return cell
    return as_text(cell)


def _accepted(texts: list[Any]) -> list[str] | None:
    return list(dict.fromkeys(filter(None, map(as_text, texts)))) or None


def _read_demonstration(cell: Any) -> str | None:
    reply = _assistants_reply(cell)
    if reply is None:
        return as_text(cell) or None
    return None if "tool_calls" in reply else prompt_text([reply]).strip() or None


def _assistants_reply(cell: Any) -> Message | None:
    """TRL's datasets give a reply as a list of messages."""
    if not (isinstance(cell, list) and cell and isinstance(cell[-1], dict) and cell[-1].get("role") == "assistant"):
        return None
    messages = read_messages(cell[-1:])
    return messages[-1] if messages else None


def _context_text(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(each, str) for each in cell):
        return "\n\n".join(cell).strip()
    return as_text(cell)


def _surrounded(content: Any, before: list[str], after: list[str]) -> Any:
    if isinstance(content, str):
        return "\n\n".join([*before, content, *after])
    opening = [{"type": "text", "text": f"{text}\n\n"} for text in before]
    return [*opening, *content, *({"type": "text", "text": f"\n\n{text}"} for text in after)]


def _with_system(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": text}, *messages]
