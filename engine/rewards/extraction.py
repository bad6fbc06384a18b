"""Finding the answer, or the JSON, in a reply."""

import json
import re
from contextlib import suppress
from typing import Any

MAX_JSON_DEPTH = 64


def after_thinking(text: str) -> str:
    """Thinking that never ends has given no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def final_answer(text: str) -> str:
    """What is in the last <answer> tag, or after GSM8K's `####`, or else all that follows any thinking."""
    text = after_thinking(text)
    if "<answer>" in text:
        return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    marked = re.search(r"(?<!#)####(?!#)(.+)\Z", text)  # on the last line only: elsewhere it is a heading
    return marked[1].strip() if marked else text


def extract_json(text: str) -> Any:
    """Bare, fenced or in <tool_call> tags; several calls give a list. Raises ValueError if there is none."""
    with suppress(ValueError):
        return _loads(text)
    text = final_answer(text)
    if calls := [part.partition("</tool_call>")[0] for part in text.split("<tool_call>")[1:]]:
        return _loads(calls[0]) if len(calls) == 1 else [_loads(call) for call in calls]
    with suppress(ValueError):
        return _loads(text)
    if fenced := text.split("```")[1::2]:
        return _loads(re.sub(r"\A[A-Za-z]+\s", "", fenced[-1]))
    start = re.search(r"[{\[]", text)
    if start is None:
        raise ValueError("no JSON")
    return _loads(text[start.start() : text.rfind("}" if start[0] == "{" else "]") + 1])


def json_object(text: str) -> dict[str, Any]:
    """The reply's one object; empty if it has none."""
    with suppress(ValueError):
        if isinstance(value := extract_json(text), dict):
            return value
    return {}


def number_within(value: Any, low: float, high: float) -> float | None:
    """A JSON number in this range. True and False are none."""
    return float(value) if type(value) in (int, float) and low <= value <= high else None


def _loads(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, as JSON does
    except RecursionError:
        raise ValueError("nested too deeply") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            item
            for each in level
            if isinstance(each, dict | list)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return value
    raise ValueError("nested too deeply")
