"""Format 1's prompts, answers and splits."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

from grpo_lab.core.errors import ConfigError
from grpo_lab.core.messages import Message, Prompt, ToolChat, Verbatim, as_text, prompt_text
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import Split
from grpo_lab.envs.dataset.examples import Example
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.dataset.pictures import entries_of, image_of, with_images

Row = dict[str, Any]
GUESSES = {
    "prompt_column": ("prompt", "messages", "question", "problem", "instruction", "query", "input", "text"),
    "answer_column": ("answer", "ground_truth", "target", "label", "solution", "expected", "output", "response"),
    "demonstration_column": ("demonstration",),
    "image_column": ("images", "image"),
    "group_column": (),
    "task_column": (),
}
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w -]*\})\}|\{([^\W\d][\w -]*)\}")


def placeholders(options: DatasetOptions) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(options.prompt_template or "") if name]


def read_examples(
    options: DatasetOptions, rows: list[Row], folder: Path | None
) -> tuple[list[Example], dict[str, str | None]]:
    """With the columns that were chosen, by option."""
    names = list(dict.fromkeys(name for row in rows[:1000] for name in row))
    by_plain = {name.strip().casefold(): name for name in names}

    def find(option: str, given: str | None, guesses: Iterable[str] = ()) -> str | None:
        if not given:
            return next((by_plain[name] for name in guesses if name in by_plain), None)
        if given not in names and given.strip().casefold() not in by_plain:
            raise ConfigError({f"env.{option}": f"there is no column {given!r}. Choose from: {', '.join(names)}."})
        return given if given in names else by_plain[given.strip().casefold()]

    chosen: dict[str, str | None] = {"prompt_column": None} if options.prompt_template else {}
    chosen |= {"image_column": "none"} if options.image_column == "none" else {}
    for option, guesses in GUESSES.items():
        if option not in chosen:
            unused = [name for name in guesses if name != (chosen.get("prompt_column") or "").strip().casefold()]
            chosen[option] = find(option, getattr(options, option), unused)
    columns = {option.removesuffix("_column"): name or "" for option, name in chosen.items()}
    columns |= {"tools": by_plain.get("tools", "")} | ({"image": ""} if options.image_column == "none" else {})
    in_template = {name: str(find("prompt_template", name)) for name in placeholders(options)}
    return [_example(options, row, columns, in_template, folder) for row in rows], chosen


def _example(
    options: DatasetOptions, row: Row, columns: dict[str, str], in_template: dict[str, str], folder: Path | None
) -> Example:
    content = row.get(columns["prompt"])
    if options.prompt_template:
        cells = {name: as_text(row.get(column)) for name, column in in_template.items()}
        filled = PLACEHOLDER.sub(lambda match: match[1] or cells[match[2]], options.prompt_template)
        content = filled if any(cells.values()) else ""
    answer, demonstration = (as_text(row.get(columns[use])) or None for use in ("answer", "demonstration"))
    objects = _objects(content)
    was_text = not (objects and all("role" in each for each in objects))
    messages: list[Message] = [{"role": "user", "content": "" if content == [] else as_text(content)}]
    if not was_text:
        messages = [{"content": ""} | {key: item for key, item in each.items() if item is not None} for each in objects]
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer = answer or as_text(last.get("tool_calls") or last.get("content")) or None
        demonstration = demonstration or as_text(last.get("content")) or None
    images = [image_of(entry, folder) for entry in entries_of(row.get(columns["image"]))]
    if images:
        messages, row = with_images(messages, images), {**row, columns["image"]: " ".join(map(str, images))}
    if not any(as_text(message.get("content")) for message in messages if message["role"] != "system"):
        return Example(None, answer, demonstration, row, was_text)

    question = prompt_text(messages)
    if options.system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": options.system_prompt}, *messages]
    tools = _objects(row.get(columns["tools"]))
    prompt: Prompt = ToolChat(Verbatim(messages), tools) if tools else Verbatim(messages)
    if was_text and options.raw_prompt and not images:
        prompt = str(content)
    task, group = as_text(row.get(columns["task"])) or None, as_text(row.get(columns["group"] or columns["image"]))
    return Example(prompt, answer, demonstration, row, was_text, task, question=question, group=group)


def _objects(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) and all(isinstance(each, dict) for each in value) else []


def split_examples(examples: list[Example], given_test: range, options: DatasetOptions) -> dict[Split, list[int]]:
    prompts = [_comparable(prompt_text(example.prompt or "")) for example in examples]
    groups = [_comparable(example.group) for example in examples]
    pool = range(len(examples) - len(given_test))
    wanted = min(2000, round(len(pool) * options.test_fraction))
    units: dict[tuple[str, str], list[int]] = {}
    for row in pool:
        units.setdefault(("", groups[row]) if groups[row] else (prompts[row], ""), []).append(row)
    rng = seeded("split", options.split_seed)
    waiting = rng.sample(list(units.values()), len(units))

    def take(count: float) -> list[int]:
        rows: list[int] = []
        while len(rows) < count and len(waiting) > 1:
            rows += waiting.pop()
        return rows

    splits: dict[Split, list[int]] = {"test": list(given_test) or take(wanted)}
    splits["validation"] = take(wanted / 4)
    splits["train"] = sorted(row for unit in waiting for row in unit)
    held_prompts: set[str] = set()
    held_groups: set[str] = set()
    for name, candidates in splits.items():
        kept = [row for row in candidates if prompts[row] not in held_prompts and groups[row] not in held_groups]
        held_prompts.update(prompts[row] for row in kept)
        held_groups.update(groups[row] for row in kept if groups[row])
        once = list({prompts[row]: row for row in kept}.values())
        splits[name] = kept if name == "train" else rng.sample(once, len(once))
    return splits


def _comparable(text: str) -> str:
    return " ".join(normalize("NFC", text).casefold().split())
