"""A reply as its thinking, its answer and its tool calls.

A reply's own marks say which format it is in. So no tokenizer is loaded, and a chat template that was edited or is
new makes no difference.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from grpo_lab.rewards.json_text import load_json
from grpo_lab.rewards.thinking import split_thinking, with_think_tags
from grpo_lab.rewards.tool_calls import Call, Tools, as_calls, python_calls, split_calls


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
