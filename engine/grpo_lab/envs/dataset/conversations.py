"""Conversations and tool schemas, from the layouts that datasets and APIs use, in the one that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, as_text

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
ROLES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "system": ("developer",),
    "tool": ("observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
    "tool_call": ("function_call",),
}
ROLE_OF = {other: role for role, others in ROLES.items() for other in others}
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
THINKING_PARTS = ("thinking", "reasoning")
CALL_PARTS = ("tool_use", "tool_call")
SCHEMA_TYPES = {
    **{"dict": "object", "list": "array", "tuple": "array"},
    **{"float": "number", "int": "integer", "str": "string", "bool": "boolean"},
}


def from_json_text(cell: Any) -> Any:
    """Spreadsheets, and Parquet files with ragged schemas, hold lists and objects as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def read_messages(cell: Any) -> list[Message] | None:
    """None if the cell is no conversation."""
    turns = from_json_text(cell)
    if _is_turn(turns):
        turns = [turns]
    if not isinstance(turns, list) or not turns:
        return None
    if all(isinstance(each, list) and all(map(_is_turn, each)) for each in turns):
        if len(turns) > 1:
            raise InputError(
                f"it has {len(turns)} rounds of messages, and no replies between them. A row is one question: "
                "for several turns, write an environment."
            )
        turns = turns[0]
    turns = [from_json_text(each) for each in turns]
    if all(map(_is_turn, turns)):
        return _merged([message for turn in turns for message in _read_turn(turn)])
    if all(isinstance(each, dict) and each.get("type") in (*TEXT_PARTS, *IMAGE_PARTS) for each in turns):
        return _read_turn({"role": "user", "content": turns})
    odd = next((each for each in turns if isinstance(each, dict) and not _is_turn(each)), None)
    if odd is not None and (isinstance(cell, list) or any(map(_is_turn, turns))):
        raise InputError(f"a chat message needs a role and content, but has: {', '.join(odd)}")
    return None


def read_history(cell: Any) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its reply."""
    pairs = from_json_text(cell)
    if not isinstance(pairs, list) or not all(_is_pair(each) for each in pairs):
        return read_messages(cell) or []
    messages = []
    for asked, replied in pairs:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return messages


def read_tools(cell: Any) -> list[dict[str, Any]] | None:
    """None if the cell holds no tool schemas."""
    listed = from_json_text(cell)
    if not isinstance(listed, list):
        listed = [listed]
    tools = []
    for each in map(from_json_text, listed):
        function = from_json_text(each.get("function", each)) if isinstance(each, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        tools.append({"type": "function", "function": _read_function(function)})
    return tools or None


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict) or not any(isinstance(value.get(key), str) for key in ROLE_KEYS):
        return False
    return any(key in value for key in (*CONTENT_KEYS, "tool_calls", "function_call"))


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _first_given(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _read_turn(turn: dict[str, Any]) -> list[Message]:
    """One message, after any tool results that the turn holds as parts."""
    role = _first_given(turn, ROLE_KEYS).strip().lower().replace("-", "_")
    role = ROLE_OF.get(role, role)
    content = _first_given(turn, CONTENT_KEYS)
    calls = _read_calls(turn.get("tool_calls") or turn.get("function_call"))
    if role == "tool_call":
        role, content, calls = "assistant", None, _read_calls(content)
    read_here = (*ROLE_KEYS, *CONTENT_KEYS, "tool_calls", "function_call")
    others = {key: value for key, value in turn.items() if key not in read_here and value is not None}

    results, parts = [], []
    for part in _as_parts(content):
        kind = part.get("type", "text")
        if kind in TEXT_PARTS:
            parts.append({"type": "text", "text": str(_first_given(part, CONTENT_KEYS) or "")})
        elif kind in IMAGE_PARTS:
            parts.append(_read_image_part(part))
        elif kind in CALL_PARTS:
            calls += _read_calls(part.get("value") or part)
        elif kind == "tool_result":
            results += _read_turn(
                {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            )
        elif kind not in THINKING_PARTS:  # earlier thinking is no part of a prompt
            raise InputError(f"a message has a part of the type {kind!r}. A model can be sent text and images.")
    if results and not parts:
        return results
    has_image = any(part["type"] == "image" for part in parts)
    content = parts if has_image else "\n".join(part["text"] for part in parts)
    return [*results, {"role": role, "content": content, **others, **({"tool_calls": calls} if calls else {})}]


def _as_parts(content: Any) -> list[dict[str, Any]]:
    if content is None:
        return []
    parts = []
    known = (*TEXT_PARTS, *IMAGE_PARTS, *THINKING_PARTS, *CALL_PARTS, "tool_result")
    for each in content if isinstance(content, list) else [content]:
        if isinstance(each, str):
            parts.append({"type": "text", "text": each})
        elif isinstance(each, dict) and (each.get("type") in known or each.keys() == {"text"} or _is_medium(each)):
            parts.append(each)
        else:  # data, such as a tool's result
            return [{"type": "text", "text": as_text(content)}]
    return parts


def _is_medium(part: dict[str, Any]) -> bool:
    return any(word in str(part.get("type")) for word in ("audio", "video", "input_file", "document"))


def _read_image_part(part: dict[str, Any]) -> dict[str, Any]:
    """With no image of its own, it marks the place of one from the image column."""
    source = _first_given(part, ("image", "image_url", "url", "path", "value"))
    if isinstance(source, dict) and "url" in source:
        source = source["url"]
    return {"type": "image", "image": source} if source else {"type": "image"}


def _read_calls(value: Any) -> list[dict[str, Any]]:
    listed = from_json_text(value)
    if not listed:
        return []
    calls = []
    for call in map(from_json_text, listed if isinstance(listed, list) else [listed]):
        function = from_json_text(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"a tool call must be JSON with a name and arguments, not {as_text(call)[:80]!r}")
        arguments = from_json_text(_first_given(function, ("arguments", "parameters", "input", "args")) or {})
        if not isinstance(arguments, dict):
            raise InputError(f"the arguments of a call to {function['name']} are no JSON object: {arguments!r:.80}")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _merged(messages: list[Message]) -> list[Message]:
    """An assistant's turns in a row are one reply, as when each of its parallel calls is a turn."""
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged else {}
        are_text = isinstance(last.get("content"), str) and isinstance(message["content"], str)
        if last.get("role") == message["role"] == "assistant" and are_text:
            last["content"] = "\n\n".join(filter(None, [last["content"], message["content"]]))
            if "tool_calls" in message:
                last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
        else:
            merged.append(message)
    return merged


def _read_function(function: dict[str, Any]) -> dict[str, Any]:
    schema = from_json_text(_first_given(function, ("parameters", "input_schema")) or {})
    if isinstance(schema, dict) and all(isinstance(each, dict) for each in schema.values()):
        schema = {"type": "object", "properties": schema.get("properties", schema)}  # the arguments alone, by name
    others = {key: value for key, value in function.items() if key not in ("type", "parameters", "input_schema")}
    description = function.get("description") or ""  # some templates fail without one
    return {**others, "description": description, "parameters": _with_json_types(schema)}


def _with_json_types(schema: Any) -> Any:
    """Templates and parsers know JSON Schema's names for types, and not Python's."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = SCHEMA_TYPES.get(schema["type"], schema["type"])
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _with_json_types(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _with_json_types(schema["items"])
    return schema
