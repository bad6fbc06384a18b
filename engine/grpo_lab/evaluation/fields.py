"""Tasks whose answers are JSON objects: how a policy does on each field, and its slot F1."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from grpo_lab.core.messages import as_text
from grpo_lab.evaluation.answer_scores import Counting, FieldScores
from grpo_lab.rewards.extraction import extract_json, json_of
from grpo_lab.rewards.json_match import is_same, leaves
from grpo_lab.rewards.sample import Sample
from grpo_lab.rewards.tool_calls import as_calls

MOST_FIELDS = 200
OTHER_FIELDS = "(fields that no answer has)"
WHOLE_VALUE = "(no field)"
Slot = tuple[str, Any]  # a field and a value


class FieldResult(NamedTuple):
    scores: FieldScores
    # One for each problem. Their mean is the slot F1, and their spread gives its interval, by the delta method.
    slot_f1: list[float]


def field_result(samples: Sequence[Sequence[Sample]]) -> FieldResult | None:
    """None unless the answers are objects, or lists of objects, that are no tool calls."""
    answered = [replies for replies in samples if replies[0].answer is not None]
    try:
        answers = [extract_json(as_text(replies[0].answer)) for replies in answered]
    except ValueError:
        return None
    if any(replies[0].tools for replies in answered) or not all(map(_has_fields, answers)):
        return None
    wanted = [_slots(answer) for answer in answers]
    known = {field for slots in wanted for field, _ in slots}
    if len(answers) < 2 or not known:
        return None

    counting, hits, sizes = Counting(), [], []
    for replies, slots in zip(answered, wanted, strict=True):
        hit = size = 0
        for sample in replies:
            given = _slots_in(sample)
            agreed = _agreed(slots, given)
            named = [field if field in known else OTHER_FIELDS for field, _ in given]
            counting.add([field for field, _ in slots], named, agreed)
            hit += 2 * len(agreed)
            size += len(slots) + len(given)
        hits.append(hit)
        sizes.append(size)
    in_all, mean_size = counting.in_all(), fmean(sizes)
    fields = sorted(counting.by_name(), key=lambda each: -each.wanted)[:MOST_FIELDS]
    values = [in_all.f1 + (hit - in_all.f1 * size) / mean_size for hit, size in zip(hits, sizes, strict=True)]
    return FieldResult(FieldScores(fields=fields, slots=in_all), values)


def _has_fields(answer: Any) -> bool:
    objects = answer if isinstance(answer, list) else [answer]
    return all(isinstance(each, dict) for each in objects) and not as_calls(answer)


def _slots(value: Any) -> list[Slot]:
    """A list's items all belong to its field, in any order. An empty value claims nothing."""
    slots = []
    for path, leaf in leaves(value, ()):
        if leaf not in (None, "", [], {}):
            slots.append((".".join(key for key in path if isinstance(key, str)) or WHOLE_VALUE, leaf))
    return slots


def _slots_in(sample: Sample) -> list[Slot]:
    try:
        return _slots(json_of(sample.parsed))
    except ValueError:
        return []


def _agreed(wanted: list[Slot], given: list[Slot]) -> list[str]:
    """The field of each slot that both have."""
    unmatched: dict[str, list[Any]] = {}
    for field, value in given:
        unmatched.setdefault(field, []).append(value)
    agreed = []
    for field, value in wanted:
        for place, other in enumerate(unmatched.get(field, ())):
            if is_same(value, other, typed=False):
                del unmatched[field][place]
                agreed.append(field)
                break
    return agreed
