"""A reply as its thinking, its answer and its tool calls.

A reply's own marks say which format it is in. So no tokenizer is loaded, and a chat template that was edited or is
new makes no difference.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from grpo_lab.rewards.json_text import load_json
from grpo_lab.rewards.tool_calls import Call, Tools, as_calls, python_calls, split_calls

# The opening and closing marks of Gemma 4, Mistral, Cohere, Seed, Kimi and Apertus.
MARKS = [
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
]
# What frames an answer or ends a turn. The model's stop token is gone by now, but a reply in a file may have it.
FRAMES = re.compile(r"<\|(?:START|END)_RESPONSE\|>|<\|(?:begin|end)_of_box\|>|<\|python_tag\|>")
END_OF_TURN = re.compile(
    r"(?:<\|(?:im_end|eot_id|eom_id|eot|end|endoftext|observation|END_OF_TURN_TOKEN)\|>"
    r"|<turn\|>|<\|tool_response>|<end_of_(?:turn|utterance)>|</assistant>|<\uff5cend▁of▁sentence\uff5c>)\s*\Z"
)
END_OF_MESSAGE = re.compile(r"<\|(?:end|eom|eot|call|return|start)\|>")
CONTENT_KIND = re.compile(r"<\|content_(thinking|text|invoke_tool_json)\|>")


class ParsedReply(NamedTuple):
    whole: str  # all of it, with the model's own thinking marks as <think> tags
    thinking: str
    text: str  # what follows the thinking, less any marked calls
    calls: Sequence[Call] = ()
    malformed_call: bool = False  # then it has no calls, and their markup stays in `text`


def parse_reply(reply: str, tools: Tools = ()) -> ParsedReply:
    """Never raises. With tools on offer, a reply that is a bare call counts as one, as Llama 3's are."""
    if _is_json(reply):  # any marks in it are inside its strings
        return ParsedReply(reply, "", reply.strip(), bare_calls(reply, tools) if tools else ())
    whole = with_think_tags(reply)
    thinking, answer = split_thinking(whole)
    try:
        text, calls = split_calls(answer, tools)
    except ValueError:
        return ParsedReply(whole, thinking, answer, malformed_call=True)
    if tools and not calls:
        calls = bare_calls(text, tools)
    return ParsedReply(whole, thinking, text, calls)


def parse_with_template(reply: str, template: dict[str, Any], tools: Tools) -> ParsedReply | None:
    """For a format that only the tokenizer's own `response_template` describes. None if it finds nothing more."""
    from transformers.utils.chat_parsing import parse_response

    try:
        message = parse_response(reply, template, prefix="", tools=list(tools))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    thinking = str(message.get("reasoning_content") or message.get("thinking") or "")
    text = str(message.get("content") or "")
    calls = as_calls(message.get("tool_calls")) or []
    if not thinking and not calls:
        return None
    return ParsedReply(f"<think>{thinking}</think>{text}" if thinking else reply, thinking, text, calls)


def bare_calls(text: str, tools: Tools) -> list[Call]:
    """Text that is nothing but calls, as JSON or as Python."""
    with suppress(ValueError):
        return as_calls(load_json(text)) or []
    if text.rstrip().endswith((")", ")]")):
        with suppress(ValueError):
            return python_calls(text, tools)
    return []


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        load_json(text)
    except ValueError:
        return False
    return True


def with_think_tags(text: str) -> str:
    """With each model family's own thinking marks rewritten as <think> tags."""
    if "<|message|>" in text or "<|channel|>" in text:
        return "".join(map(_channel_message, END_OF_MESSAGE.split(text)))
    if CONTENT_KIND.search(text):
        return "".join(map(_inkling_message, text.split("<|end_message|>")))
    for opening, closing in MARKS:
        text = text.replace(opening, "<think>").replace(closing, "</think>")
    return FRAMES.sub("", END_OF_TURN.sub("", text))


def split_thinking(tagged: str) -> tuple[str, str]:
    """The thinking, and what follows it. The prompt may have opened it, and if it never ends nothing follows."""
    before, _, after = tagged.rpartition("</think>")
    answer, _, unfinished = after.partition("<think>")
    thinking = re.sub("</?think>", "\n", f"{before}\n{unfinished}")
    return thinking.strip(), answer.strip()


def opened_thinking(prompt: str) -> str:
    """The mark with which the end of a rendered prompt opens the model's thinking, if it does."""
    for opening in ["<think>", *(opening for opening, _ in MARKS)]:
        if prompt.rstrip().endswith(opening):
            return prompt[prompt.rindex(opening) :]
    return ""


def _inkling_message(message: str) -> str:
    """Inkling replies in several messages, each with a mark that says what it holds."""
    kind = CONTENT_KIND.search(message)
    if not kind:
        return ""
    body = message[kind.end() :]
    if kind[1] == "thinking":
        return f"<think>{body}</think>"
    return body if kind[1] == "text" else f"<tool_call>{body}</tool_call>"


def _channel_message(message: str) -> str:
    """gpt-oss and Muse reply in several messages, each with a header that says whom it is for."""
    header, _, body = message.partition("<|message|>")
    if not body:
        return ""
    recipient = re.search(r"\bto=([^\s<]+)", header)
    if recipient and recipient[1] not in ("self", "user"):
        if body.lstrip().startswith("<"):  # Muse's calls have markup of their own
            return body
        name = json.dumps(recipient[1].removeprefix("functions."))
        return f'<tool_call>{{"name": {name}, "arguments": {body}}}</tool_call>'
    if re.search("analysis|commentary|to=self", header):
        return f"<think>{body}</think>"
    return body
