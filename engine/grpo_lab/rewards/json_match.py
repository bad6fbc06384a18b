"""The layer that compares a reply's JSON, or its tool calls, with the answer's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from grpo_lab.core.messages import Answer, as_text
from grpo_lab.rewards.extraction import FENCE, extract_json, json_of
from grpo_lab.rewards.json_text import load_json
from grpo_lab.rewards.replies import ParsedReply, bare_calls, parse_reply
from grpo_lab.rewards.sample import BuiltIn, Sample, UnusableAnswer
from grpo_lab.rewards.tool_calls import Call, Tools, as_calls

Path = tuple[Any, ...]


class Tally(NamedTuple):
    agreed: int
    fields: int


class ExpectedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    lists_accepted_values: bool = False  # as BFCL does, where "" means that the argument may be left out


class JsonMatch(BuiltIn):
    """The share of fields on which the reply's JSON and the answer's agree. Extra fields count against it."""

    needs_answer = True

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        _expected_value(answer, ())

    def score(self, sample: Sample) -> float:
        assert sample.answer is not None
        expected = _expected_value(sample.answer, sample.tools)
        reply = sample.parsed
        calls = _given_calls(reply, sample.tools)
        if expected == [] and sample.tools:
            return float(bool(reply.text) and not calls and not reply.malformed_call)

        expected_calls = _expected_calls(expected, sample.tools)
        # Without tools, only a reply that makes calls tells BFCL's layout from ordinary JSON.
        if expected_calls and (calls or sample.tools or as_calls(expected)):
            return _score_calls(expected_calls, calls, typed=bool(sample.tools))
        try:
            tally = _compare(expected, json_of(reply), typed=False)
        except ValueError:
            return 0.0
        return tally.agreed / tally.fields


def write_json_answer(answer: Answer, tools: Tools) -> str:
    """A reply that earns full credit."""
    if answer == [] and tools:
        return "None of these tools fits."
    calls = _expected_calls(answer, tools) if tools else []
    if not any(call.lists_accepted_values for call in calls):
        return as_text(answer)
    return as_text([{"name": call.name, "arguments": _first_accepted(call.arguments)} for call in calls])


def _first_accepted(value: Any) -> Any:
    if _lists_accepted_values(value):
        return {key: _first_accepted(values[0]) for key, values in value.items() if values and "" not in values}
    return [_first_accepted(each) for each in value] if isinstance(value, list) else value


def _expected_value(answer: Answer, tools: Tools) -> Any:
    if not isinstance(answer, str):
        try:
            return load_json(as_text(answer))
        except ValueError as error:
            raise UnusableAnswer(answer, f"is not usable JSON: {error}") from None
    with suppress(ValueError):
        return load_json(answer)
    calls = bare_calls(answer, tools) or parse_reply(answer, tools).calls
    if calls:
        return list(calls)
    try:
        return extract_json(answer)
    except ValueError:
        raise UnusableAnswer(answer, "is not JSON") from None


def _given_calls(reply: ParsedReply, tools: Tools) -> Sequence[Call]:
    if reply.calls or reply.malformed_call:
        return reply.calls
    fence = FENCE.fullmatch(reply.text)
    calls = bare_calls(fence[1] if fence else reply.text, tools)
    with suppress(ValueError):
        return calls or as_calls(json_of(reply)) or []
    return []


def _expected_calls(value: Any, tools: Tools) -> list[ExpectedCall]:
    """Empty if the value is other JSON."""
    calls = as_calls(value)
    if calls:
        return [ExpectedCall(**call) for call in calls]
    expected = []
    for item in value if isinstance(value, list) else []:
        if isinstance(item, str) and (written := bare_calls(item, tools)):
            expected += [ExpectedCall(**call) for call in written]
        elif isinstance(item, dict) and len(item) == 1 and _lists_accepted_values(*item.values()):
            ((name, arguments),) = item.items()
            expected.append(ExpectedCall(name, arguments, lists_accepted_values=True))
        else:
            return []
    return expected


def _lists_accepted_values(arguments: Any) -> bool:
    return isinstance(arguments, dict) and all(isinstance(values, list) for values in arguments.values())


def _score_calls(expected: list[ExpectedCall], given: Sequence[Call], typed: bool) -> float:
    """Calls are paired in the best way, whatever their order. More calls than were asked for are a hedge."""
    if not given or len(given) > len(expected):
        return 0.0
    tallies = [[_compare_call(wanted, call, typed) for call in given] for wanted in expected]
    pairs = {0: 0}
    if len(expected) > 1:
        from scipy.optimize import linear_sum_assignment

        shares = [[tally.agreed / tally.fields for tally in row] for row in tallies]
        pairs = dict(zip(*linear_sum_assignment(shares, maximize=True), strict=True))
    agreed = fields = 0
    for place, wanted in enumerate(expected):
        tally = tallies[place][pairs[place]] if place in pairs else Tally(0, 1 + len(wanted.arguments))
        agreed += tally.agreed
        fields += tally.fields
    return agreed / fields


def _compare_call(wanted: ExpectedCall, call: Call, typed: bool) -> Tally:
    """The name is one of a call's fields, and with the wrong name none agrees."""
    if wanted.lists_accepted_values:
        tally = _compare_with_accepted(wanted.arguments, call["arguments"])
    elif wanted.arguments:
        tally = _compare(wanted.arguments, call["arguments"], typed)
    else:
        tally = Tally(0, len(call["arguments"]))
    return Tally(tally.agreed + 1 if call["name"] == wanted.name else 0, tally.fields + 1)


def _compare_with_accepted(accepted: dict[str, Any], given: dict[str, Any]) -> Tally:
    required = {key for key, values in accepted.items() if values and "" not in values}
    agreed = 0
    for key, value in given.items():
        agreed += any(_is_accepted(each, value) for each in accepted.get(key, []))
    return Tally(agreed, len(required | given.keys()))


def _is_accepted(wanted: Any, value: Any) -> bool:
    if _lists_accepted_values(wanted) and isinstance(value, dict):
        tally = _compare_with_accepted(wanted, value)
        if tally.agreed == tally.fields:
            return True
    if isinstance(wanted, list) and isinstance(value, list):
        return len(wanted) == len(value) and all(map(_is_accepted, wanted, value))
    if isinstance(wanted, str) and isinstance(value, str):  # BFCL lists no variants of case or spacing
        return "".join(wanted.casefold().split()) == "".join(value.casefold().split())
    return is_same(wanted, value, typed=True)


def _compare(expected: Any, given: Any, typed: bool) -> Tally:
    wanted, found = dict(leaves(expected, ())), dict(leaves(given, ()))
    agreed = sum(path in found and is_same(value, found[path], typed) for path, value in wanted.items())
    # An extra field that is null claims nothing, and Parquet cannot tell the answer's from a missing one.
    paths = wanted.keys() | {path for path, value in found.items() if value is not None}
    if wanted.keys() != found.keys() and given == {}:  # the empty object is no extra field
        paths.discard(())
    return Tally(agreed, len(paths))


def leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def is_same(wanted: Any, value: Any, typed: bool) -> bool:
    """True is not 1, though 1.0 is. Unless a tool's schema fixes the types, so is "1.00"."""
    if isinstance(wanted, bool) != isinstance(value, bool):
        return False
    if not typed and isinstance(wanted, str) != isinstance(value, str):
        return _as_number(wanted) == _as_number(value)
    return wanted == value


def _as_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?", value):
        return load_json(value)
    return value
