"""Prompts, replies and answers, as every part of the engine passes them. Nothing here knows about tokens."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from grpo_lab.core.images import Image

# A chat message as transformers takes it: `content` is text, or a list of parts:
# {"type": "text", "text": …} and {"type": "image", "image": Image}. A last message of the assistant's with
# "prefill": True is the opening of the reply, which the model goes on from.
Message = dict[str, Any]


class Verbatim(list[Message]):
    """Messages that go to the chat template as they are, unchecked, as a stored run of format 1 sent them."""


class ToolChat(NamedTuple):
    """Messages with tools of their own, for the chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]]


Prompt = str | list[Message] | ToolChat
# A row's answer keeps the type that it has in the data. For a layer that compares text, a list is of accepted answers.
Answer = str | int | float | bool | list[Any] | dict[str, Any]
# A score is None only where the layer does not apply, never for a malformed reply.
Scores = dict[str, float | None]


@dataclass(frozen=True)
class Reply:
    text: str
    token_count: int | None = None  # None when no model wrote it
    finished: bool = True  # False when it was cut off at the length limit
    # For the model's own later turns: the ids as they were sampled, and the length of a raw prompt that they followed.
    ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    prompt_characters: int = field(default=0, repr=False, compare=False)

    def after(self, prompt: Prompt) -> "Reply":
        return replace(self, prompt_characters=len(prompt)) if isinstance(prompt, str) else self


def messages_of(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt.messages if isinstance(prompt, ToolChat) else prompt


def split_prefill(prompt: Prompt) -> tuple[list[Message], str]:
    """Its messages, and any opening of the reply that follows them."""
    messages = messages_of(prompt)
    if messages and messages[-1].get("prefill"):
        return messages[:-1], messages[-1]["content"]
    return messages, ""


def left_open(prefill: str) -> str:
    """From the first tag, code fence or JSON bracket that it does not close. That much belongs to the reply."""
    starts = [tag.start() for tag in re.finditer(r"<(\w+)>", prefill) if f"</{tag[1]}>" not in prefill[tag.end() :]]
    if prefill.count("```") % 2:
        starts.append(prefill.rindex("```"))
    brackets = []
    for mark in re.finditer(r"(?:\\boxed)?[{\[]|[}\]]", prefill):
        if mark[0] not in "}]":
            brackets.append(mark.start())
        elif brackets:
            brackets.pop()
    return prefill[min(starts + brackets, default=len(prefill)) :]


def prompt_text(prompt: Prompt) -> str:
    """A prompt as a person reads it."""
    return "\n\n".join(_content_text(message["content"]) for message in messages_of(prompt))


def _content_text(content: Any) -> str:
    if not isinstance(content, list):
        return str(content)
    text = ""
    for part in content:
        if part.get("text"):
            text += part["text"]
        elif part.get("image"):
            text += f"\n{part['image']}\n"
    return text.strip("\n")


def images_of(prompt: Prompt) -> list[Image]:
    images = []
    for message in messages_of(prompt):
        if isinstance(message["content"], list):
            images += [part["image"] for part in message["content"] if isinstance(part.get("image"), Image)]
    return images


def as_text(value: Any) -> str:
    """A cell or an answer as a person reads it."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value).strip()  # NaN is how pandas writes an empty cell
