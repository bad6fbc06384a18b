"""Which columns mean what, and how a row becomes a prompt, an answer and a demonstration."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from engine.envs.contract import Message, Prompt, ToolChat, as_text
from engine.envs.dataset.options import DatasetOptions
from engine.envs.dataset.pictures import IMAGE_NAMES, NO_IMAGES, entries_of, image_of, with_images
from engine.errors import ConfigError, InputError
from engine.settings import suggest

# The likeliest first.
PROMPT_NAMES = ("prompt", "messages", "question", "problem", "instruction", "query", "input", "text")
ANSWER_NAMES = ("answer", "ground_truth", "target", "label", "solution", "expected", "output", "response")
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w -]*\})\}|\{([^\W\d][\w -]*)\}")  # {{kept as text}} or {column}


class Example(NamedTuple):
    prompt: Prompt | None  # None if it is empty
    answer: str | None
    demonstration: str | None
    row: Mapping[str, Any]
    prompt_was_text: bool
    task: str | None = None


def known_names(options: DatasetOptions) -> set[str]:
    given = [options.prompt_column, options.answer_column, options.demonstration_column, options.group_column]
    given += _placeholders(options)
    return {*PROMPT_NAMES, *ANSWER_NAMES, *(_plain(name) for name in given if name)}


def _placeholders(options: DatasetOptions) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(options.prompt_template or "") if name]


def _plain(name: str) -> str:
    return name.strip().casefold()


class Columns:
    """The options' columns, found whatever their case, or guessed."""

    def __init__(self, options: DatasetOptions, names: Iterable[str], folder: Path | None = None) -> None:
        """`folder` is the data's own, where its images are."""
        self.options, self.folder = options, folder
        self.names = list(names)
        self._by_plain = {_plain(name): name for name in self.names}
        self._in_template = {name: self._find("prompt_template", name) for name in _placeholders(options)}
        if options.prompt_template and not self._in_template:
            raise ConfigError({"env.prompt_template": "names no {column}, so every prompt would be the same"})
        self.prompt = None if options.prompt_template else self._choose("prompt_column", PROMPT_NAMES)
        if self.prompt is None and not options.prompt_template:
            raise ConfigError({"env.prompt_column": f"cannot be guessed. Choose from: {', '.join(self.names)}."})
        self.answer = self._choose(
            "answer_column", [name for name in ANSWER_NAMES if name != _plain(self.prompt or "")]
        )
        if self.answer in self._in_template.values():  # as in \boxed{answer}
            problem = f"would show the model the answer. To keep the braces as text, write {{{{{self.answer}}}}}."
            raise ConfigError({"env.prompt_template": problem})
        self.demonstration = self._choose("demonstration_column", ["demonstration"])
        self.group = self._choose("group_column", [])
        self.task = self._choose("task_column", [])
        self.image = None if options.image_column == NO_IMAGES else self._choose("image_column", IMAGE_NAMES)

    def chosen(self) -> dict[str, str | None]:
        return {
            "prompt_column": self.prompt,
            "answer_column": self.answer,
            "demonstration_column": self.demonstration,
            "group_column": self.group,
            "image_column": self.image or self.options.image_column,
            "task_column": self.task,
        }

    def example(self, row: Mapping[str, Any]) -> Example:
        content = self._filled_template(row) if self.prompt is None else row.get(self.prompt)
        answer, demonstration = (as_text(row.get(name or "")) or None for name in (self.answer, self.demonstration))
        messages = _as_messages(content)
        was_text = messages is None
        if messages is None:
            messages = [{"role": "user", "content": "" if content == [] else as_text(content)}]
        elif messages[-1]["role"] == "assistant":  # a finished conversation: its last turn is not for the model to see
            *messages, last = messages
            reply = as_text(last.get("tool_calls") or last.get("content")) or None
            answer, demonstration = answer or reply, demonstration or as_text(last.get("content")) or None
        if images := [image_of(entry, self.folder) for entry in entries_of(row.get(self.image or ""))]:
            messages, row = with_images(messages, images), {**row, str(self.image): " ".join(map(str, images))}
        if not any(as_text(message.get("content")) for message in messages if message["role"] != "system"):
            return Example(None, answer, demonstration, row, was_text)
        prompt = str(content) if was_text and self.options.raw_prompt and not images else self._as_chat(messages, row)
        return Example(prompt, answer, demonstration, row, was_text, as_text(row.get(self.task or "")) or None)

    def _as_chat(self, messages: list[Message], row: Mapping[str, Any]) -> Prompt:
        if self.options.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.options.system_prompt}, *messages]
        tools = _as_objects(row.get(self._by_plain.get("tools", "")))
        return ToolChat(messages, tools) if tools else messages

    def _filled_template(self, row: Mapping[str, Any]) -> str:
        """Empty if every cell that it names is."""
        cells = {name: as_text(row.get(column)) for name, column in self._in_template.items()}
        filled = PLACEHOLDER.sub(lambda match: match[1] or cells[match[2]], self.options.prompt_template or "")
        return filled if any(cells.values()) else ""

    def _choose(self, option: str, guesses: Iterable[str]) -> str | None:
        if given := getattr(self.options, option):
            return self._find(option, given)
        return next((self._by_plain[name] for name in guesses if name in self._by_plain), None)

    def _find(self, option: str, name: str) -> str:
        if name in self.names:
            return name
        if _plain(name) not in self._by_plain:
            raise ConfigError({f"env.{option}": f"there is no column {name!r}. {suggest(name, self.names)}"})
        return self._by_plain[_plain(name)]


def _as_objects(value: Any) -> list[dict[str, Any]] | None:
    """A list of objects, also when a spreadsheet's cell holds it as JSON."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) and value and all(isinstance(each, dict) for each in value) else None


def _as_messages(value: Any) -> list[Message] | None:
    objects = _as_objects(value)
    if objects and all("role" in each for each in objects):
        # Parquet gives every message every key, with None where it has none.
        return [{"content": ""} | {key: item for key, item in each.items() if item is not None} for each in objects]
    if objects and isinstance(value, list):
        raise InputError(f"a chat message needs a role and content, but has: {', '.join(objects[0])}")
    return None
