"""Finding the answer, or the JSON, in a reply of any model's format.

A reply that hedges between answers must earn nothing for either, so those that it offers side by side stay together.
"""

import re
from contextlib import suppress
from typing import Any

from grpo_lab.rewards.json_text import json_values, load_json
from grpo_lab.rewards.replies import ParsedReply, parse_reply, split_thinking, with_think_tags
from grpo_lab.rewards.tool_calls import as_calls, plain_calls

# The words with which a reply hedges between answers, rules one out, or corrects itself. Match them ignoring case.
OR = (
    r"(?:\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|oder|ou|или"
    r"|(?:could|might|may|can) (?:also |well )?be)\b|或者?|还是|または)"
)
NOT = (
    r"(?:\b(?:not|never|cannot|neither|nor|except|rather than|instead of)|n['’]t|不是|不选)(?: (?:be|equal|equal to))?"
)
IS_WRONG = (
    r"(?:(?:is|are|was|would be|seems) (?:also |both |all |clearly )?"
    r"(?:wrong|incorrect|false|a (?:common )?(?:mistake|distractor|trap)|not (?:right|correct|the (?:\w+ )?answer))"
    r"|(?:isn['’]t|aren['’]t|cannot be|can['’]t be) (?:right|correct|the (?:\w+ )?answer)|是?错|不对|不正确)"
)
CORRECTION = re.compile(r"(?i)\b(?:wait|actually|no|sorry|oops|mistake|wrong|correction|final|instead)\b|最终")
SHORT_GAP = 40  # characters

# Tags that prompts ask for. They are no model's own, but a guess inside them is no answer either.
WORKING = re.compile(r"<(thinking|reasoning|thought|scratchpad)>.*?(?:</\1>|(?=<answer>(?!.*</\1>))|\Z)", re.DOTALL)
ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)", re.DOTALL)
HASHES = re.compile(r"(?<!#)####(?!#)(.+)\Z")  # on the last line only: elsewhere it is a heading
FENCE = re.compile(r"```(?:[A-Za-z]+\s)?(.*?)(?:```|\Z)", re.DOTALL)


def after_thinking(text: str) -> str:
    """Thinking that never ends has given no answer."""
    return split_thinking(with_think_tags(text))[1]


def final_answer(text: str) -> str:
    """What is in the last <answer> tag, or after GSM8K's `####`, or else all that follows any thinking."""
    return marked_answer(after_thinking(text))


def marked_answer(text: str) -> str:
    """`final_answer`, for text whose thinking is gone. Answers offered side by side come joined by "or"."""
    text = WORKING.sub("", text).strip()
    tags = list(ANSWER_TAG.finditer(text))
    if tags:
        last = tags[-1][1].strip()
        if len(tags) > 1 and offers_both(text[tags[-2].end() : tags[-1].start()]):
            earlier = tags[-2][1].strip()
            if earlier.strip(".…") and earlier != last:
                return f"{earlier} or {last}"
        return last
    lines = text.split("\n")
    marked = HASHES.search(lines[-1])
    if not marked:
        return text
    last = marked[1].strip()
    above = re.fullmatch(r"#### *(-?[\d.,]+|[A-Z]) *", lines[-2]) if len(lines) > 1 else None
    return f"{above[1]} or {last}" if above and above[1] != last else last


def extract_json(text: str) -> Any:
    """Bare, fenced, in prose or as a tool call; several calls give a list. Raises ValueError if there is none."""
    return json_of(parse_reply(text))


def json_of(reply: ParsedReply) -> Any:
    """`extract_json`, for a reply that is parsed already."""
    with suppress(ValueError):
        return load_json(reply.text)
    if reply.calls:
        return plain_calls(list(reply.calls))
    text = marked_answer(reply.text)
    if reply.malformed_call:  # the tags may hold JSON that is no call, such as an environment's action
        return load_json(text.partition("<tool_call>")[2].removesuffix("</tool_call>"))
    with suppress(ValueError):
        return load_json(text)
    values = _fenced_values(text) or _values_in_prose(text)
    if not values:
        raise ValueError("no JSON")
    if all(value == values[0] for value in values):
        return values[0]
    if as_calls(values):
        return values
    raise ValueError("several different JSON values")


def json_object(text: str) -> dict[str, Any]:
    """The reply's one object; empty if it has none."""
    with suppress(ValueError):
        value = extract_json(text)
        if isinstance(value, dict):
            return value
    return {}


def number_within(value: Any, low: float, high: float) -> float | None:
    """A JSON number in this range. True and False are none."""
    return float(value) if type(value) in (int, float) and low <= value <= high else None


def _fenced_values(text: str) -> list[Any]:
    """The last fenced value, with those that are offered beside it."""
    values: list[Any] = []
    end = 0
    for fence in FENCE.finditer(text):
        with suppress(ValueError):
            value = load_json(fence[1])
            between = text[end : fence.start()].strip()
            if between and not (re.search(OR, between, re.IGNORECASE) and offers_both(between)):
                values = []
            values.append(value)
            end = fence.end()
    return values


def _values_in_prose(text: str) -> list[Any]:
    """A list beside an object is taken for a footnote's [1]."""
    values = json_values(text)
    with_objects = [value for value in values if "{" in str(value)]
    return with_objects or values


def offers_both(between: str) -> bool:
    """Whether two marked answers with this text between them are both on offer. If not, the later one stands."""
    if len(between) > 2 * SHORT_GAP or CORRECTION.search(between):
        return False
    return len(between) <= SHORT_GAP or re.search(OR, between, re.IGNORECASE) is not None
