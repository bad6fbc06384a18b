"""A conversation as text, by the model's chat template. Templates drop what they do not know, without a word."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, count
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, Prompt, Verbatim, messages_of, prompt_text, split_prefill

TOOLS_INTRODUCTION = "You can call these tools. Reply with JSON that has a name and arguments."
# What a template may take out of a message, or read as a switch.
MARKUP = re.compile(r"<[^<>\s]+>|/(?:no_?)?think\b|/system_override")
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "a", "parameters": {"type": "object", "properties": {}}},
}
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
        if arguments.get("tools") and not self._takes_tools(is_verbatim):
            messages = _with_tools_listed(messages, arguments.pop("tools"))
        if not is_verbatim:
            messages = self._adapted(messages)
        if template is None:
            return f"{prompt_text(messages)}\n\n{prefill}"
        text = self._apply(messages, arguments) if is_verbatim else self._apply_without_loss(messages, arguments)
        return text + _without_repeated_tag(prefill, text)

    def _apply_without_loss(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        errors = []
        for form in self._forms(messages):
            try:
                text = self._apply(form, arguments)
                _check_nothing_is_lost(form, text)
                return text
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The least changed comes first, so a prompt that a template takes as it is never changes."""
        yield messages
        messages = _with_call_ids(messages)
        yield messages
        yield self._with_system_in_first_turn(messages)  # Mistral's drop it unless the user speaks last

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """With what the template has no place for written into the turns that it has."""
        if not self.takes_parts:
            messages = [each | {"content": _as_text(each["content"])} for each in messages]
        if any(each["role"] == "tool" or each.get("tool_calls") for each in messages) and not self._shows_tool_turns:
            messages = _with_tool_turns_as_text(messages)
        if any(len(each.get("tool_calls") or ()) > 1 for each in messages) and not self._shows_parallel_calls:
            messages = _with_one_call_a_turn(_with_call_ids(messages))
        if messages[0]["role"] == "system" and not self._shows_system_turn:
            messages = self._with_system_in_first_turn(messages)
        return messages

    def _with_system_in_first_turn(self, messages: list[Message]) -> list[Message]:
        if len(messages) < 2 or messages[0]["role"] != "system":
            return messages
        system, first, *rest = messages
        content = [{"type": "text", "text": f"{prompt_text([system])}\n\n"}, *_as_parts(first["content"])]
        return [first | {"content": content if self.takes_parts else _as_text(content)}, *rest]

    def _takes_tools(self, is_verbatim: bool) -> bool:
        """Phi-4-mini's template has the word and ignores the argument. Runs of format 1 went by the word alone."""
        return "tools" in str(self.tokenizer.chat_template) and (is_verbatim or self._shows_tools)

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows([{"role": "user", "content": "a"}], ["probe_tool"], tools=[PROBE_TOOL])

    @cached_property
    def _shows_tool_turns(self) -> bool:
        return self._shows(PROBE_TOOL_TURNS, ["probe-argument", "probe-result"])

    @cached_property
    def _shows_parallel_calls(self) -> bool:
        """Llama 3's template refuses a turn's second call, and gpt-oss's drops it."""
        question, turn, result = PROBE_TOOL_TURNS
        second = PROBE_CALL | {"function": {"name": "f", "arguments": {"x": "probe-second"}}}
        messages = [question, turn | {"tool_calls": [PROBE_CALL, second]}, result, result]
        return self._shows(_with_call_ids(messages), ["probe-argument", "probe-second"])

    @cached_property
    def _shows_system_turn(self) -> bool:
        return self._shows([{"role": "system", "content": "probe"}, {"role": "user", "content": "a"}], ["probe"])

    def _shows(self, messages: list[Message], texts: list[str], **arguments: Any) -> bool:
        try:
            rendered = self._apply(messages, arguments) if self.tokenizer.chat_template else prompt_text(messages)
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


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Each call and its result share a new id, of the nine letters and digits that Mistral's templates demand."""
    new_ids = (f"call{number:05}" for number in count(1))
    unanswered: dict[str, Any] = {}  # by new id, the id that each of the last turn's calls came with
    numbered = []
    for message in messages:
        if message.get("tool_calls"):
            calls, unanswered = [], {}
            for call in message["tool_calls"]:
                new_id = next(new_ids)
                unanswered[new_id] = call.get("id")
                calls.append(call | {"id": new_id})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            matching = [new for new, old in unanswered.items() if old == message.get("tool_call_id")]
            new_id = next(chain(matching, unanswered, new_ids))  # where ids do not tell, the order does
            unanswered.pop(new_id, None)
            message = message | {"tool_call_id": new_id}
        numbered.append(message)
    return numbered


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each is followed by its own result. Calls and results must have ids."""
    results = {each["tool_call_id"]: each for each in messages if each["role"] == "tool"}
    single = []
    for message in messages:
        if message.get("tool_calls"):
            for place, call in enumerate(message["tool_calls"]):
                single.append(message | {"content": "" if place else message["content"], "tool_calls": [call]})
                if call["id"] in results:
                    single.append(results.pop(call["id"]))
        elif message["role"] != "tool" or message["tool_call_id"] in results:
            single.append(message)
    return single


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
