"""A conversation as text, by the model's chat template. Templates drop what they do not know, without a word."""

import json
import re
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, Prompt, Verbatim, messages_of, prompt_text, split_prefill

TOOLS_INTRODUCTION = "You can call these tools. Reply with JSON that has a name and arguments."
# What a template may take out of a message, or read as a switch.
MARKUP = re.compile(r"<[^<>\s]+>|/(?:no_?)?think\b|/system_override")
PROBE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": "probe-argument"}}}
PROBE_TOOL_TURNS: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]},
    {"role": "tool", "content": "probe-result", "tool_call_id": PROBE_CALL["id"]},
]


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, takes_parts: bool) -> None:
        """`takes_parts` is for a vision model, whose template may take nothing but lists of parts."""
        self.tokenizer, self.takes_parts = tokenizer, takes_parts

    def render(self, prompt: Prompt, arguments: dict[str, Any]) -> str:
        """Up to where the model begins to write."""
        messages, prefill = split_prefill(prompt)
        template, arguments = self.tokenizer.chat_template, dict(arguments)
        is_verbatim = isinstance(messages_of(prompt), Verbatim)
        if arguments.get("tools") and "tools" not in str(template):
            messages = _with_tools_listed(messages, arguments.pop("tools"))
        if not is_verbatim:
            messages = self._adapted(messages)
        if template is None:
            return f"{prompt_text(messages)}\n\n{prefill}"
        text = self._apply(messages, arguments)
        if not is_verbatim:
            _check_nothing_is_lost(messages, text)
        return text + _without_repeated_tag(prefill, text)

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """With what the template has no place for written into the turns that it has."""
        if not self.takes_parts:
            messages = [each | {"content": _as_text(each["content"])} for each in messages]
        if any(each["role"] == "tool" or each.get("tool_calls") for each in messages) and not self._shows_tool_turns:
            messages = _with_tool_turns_as_text(messages)
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._shows_system_turn:
            system, first, *rest = messages
            content = [{"type": "text", "text": f"{prompt_text([system])}\n\n"}, *_as_parts(first["content"])]
            messages = [first | {"content": content if self.takes_parts else _as_text(content)}, *rest]
        return messages

    @cached_property
    def _shows_tool_turns(self) -> bool:
        return self._shows(PROBE_TOOL_TURNS, ["probe-argument", "probe-result"])

    @cached_property
    def _shows_system_turn(self) -> bool:
        return self._shows([{"role": "system", "content": "probe"}, {"role": "user", "content": "a"}], ["probe"])

    def _shows(self, messages: list[Message], texts: list[str]) -> bool:
        try:
            rendered = self._apply(messages, {}) if self.tokenizer.chat_template else prompt_text(messages)
        except InputError:
            return False
        return all(text in rendered for text in texts)

    def _apply(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        if self.takes_parts:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        arguments = arguments | {"tokenize": False, "add_generation_prompt": True}
        try:
            return self.tokenizer.apply_chat_template(messages, **arguments)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses the prompt: {error}") from None


def _with_tools_listed(messages: list[Message], tools: list[Any]) -> list[Message]:
    system = messages[:1] if messages[0]["role"] == "system" else []
    listing = "\n".join([TOOLS_INTRODUCTION, *map(json.dumps, tools)])
    content = f"{prompt_text(system)}\n\n{listing}".strip()
    return [{"role": "system", "content": content}, *messages[len(system) :]]


def _with_tool_turns_as_text(messages: list[Message]) -> list[Message]:
    """Calls become the JSON that the model is asked for, and results the user's turn."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message.get("tool_calls"):
            calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
            plain.append({"role": "assistant", "content": "\n".join([prompt_text([message]), *calls]).strip()})
        elif message["role"] != "tool":
            plain.append(message)
        elif before.get("role") == "tool":  # many templates want the roles to alternate
            plain[-1]["content"] += f"\nTool result: {prompt_text([message])}"
        else:
            plain.append({"role": "user", "content": f"Tool result: {prompt_text([message])}"})
    return plain


def _as_parts(content: Any) -> Any:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _as_text(content: Any) -> Any:
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content


def _check_nothing_is_lost(messages: list[Message], rendered: str) -> None:
    for number, message in enumerate(messages, start=1):
        pieces = MARKUP.split(str(_as_text(message["content"]) or ""))
        if message.get("tool_calls"):  # words beside a call are thinking to some templates
            pieces = [call.get("function", call).get("name", "") for call in message["tool_calls"]]
        elif message["role"] == "assistant":  # earlier thinking is left out on purpose
            pieces = pieces[-1:]
        for piece in pieces:
            # Word by word too, as a template may trim text or escape it as JSON.
            if piece.strip() not in rendered and not all(word in rendered for word in re.findall(r"\w+", piece)):
                raise InputError(
                    f"The model's chat template leaves out message {number}, of the role {message['role']!r}: "
                    f"{piece.strip()[:80]!r}. The model would never see it. Change that role, or the model."
                )


def _without_repeated_tag(prefill: str, rendered: str) -> str:
    """A template may itself have opened the tag that the prefill begins with."""
    opened = re.search(r"<\w+>(?=\s*\Z)", rendered[-40:])
    if opened and prefill.lstrip().startswith(opened[0]):
        return prefill.lstrip().removeprefix(opened[0]).lstrip()
    return prefill
