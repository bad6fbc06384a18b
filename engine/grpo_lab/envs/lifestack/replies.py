"""LifeStack's reply, one JSON object: reading it, writing it, and scoring its forecast."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from grpo_lab.core.messages import Reply
from grpo_lab.envs.lifestack.actions import ACTIONS, BUDGET, Resources
from grpo_lab.envs.lifestack.metrics import METRICS, Metrics
from grpo_lab.rewards.extraction import after_thinking, json_object, number_within

SHAPE = {"action_type": str, "target_domain": str, "metric_changes": dict, "resource_cost": dict, "reasoning": str}
CHANGES_SHARE = 0.75  # of the forecast's score; the rest is for its cost


class Parsed(NamedTuple):
    action: str | None
    target: str
    changes: Metrics | None  # None if any entry is not a metric with a possible change
    cost: Metrics | None
    form: float
    stops_cleanly: bool


def parse(reply: Reply) -> Parsed:
    given, text = json_object(reply.text), after_thinking(reply.text)
    action = _word(given.get("action_type"))
    is_whole = all(isinstance(given.get(key), kind) for key, kind in SHAPE.items())
    return Parsed(
        action=action if action in ACTIONS else None,
        target=_word(given.get("target_domain")),
        changes=_numbers(given.get("metric_changes"), dict.fromkeys(METRICS, 100)),
        cost=_numbers(given.get("resource_cost"), BUDGET._asdict()),
        form=(0.5 + 0.5 * is_whole) * (action in ACTIONS),
        stops_cleanly=bool(given) and reply.finished and text[:1] + text[-1:] == "{}",
    )


def write(action: str, target: str, changes: Metrics, cost: Resources, reasoning: str) -> str:
    values = (action, target, _rounded(changes), _rounded(cost._asdict()), reasoning)
    return json.dumps(dict(zip(SHAPE, values, strict=True)))


def _rounded(amounts: Metrics) -> dict[str, int]:
    return {name: round(value) for name, value in amounts.items() if round(value)}


def forecast_accuracy(parsed: Parsed, changes: Metrics, cost: Resources) -> float:
    """0-1: each part's overlap with what happened, so that huge and empty forecasts both earn little."""
    spent = {name: amount / getattr(BUDGET, name) for name, amount in cost._asdict().items()}
    stated = parsed.cost and {name: amount / getattr(BUDGET, name) for name, amount in parsed.cost.items()}
    return CHANGES_SHARE * _overlap(parsed.changes, changes) + (1 - CHANGES_SHARE) * _overlap(stated, spent)


def _overlap(stated: Metrics | None, actual: Metrics) -> float:
    if stated is None:
        return 0.0
    pairs = [(stated.get(name, 0.0), value) for name, value in actual.items()]
    size = sum(abs(first) + abs(second) for first, second in pairs)
    return 1 - sum(abs(first - second) for first, second in pairs) / size if size else 1.0


def _word(value: Any) -> str:
    return "_".join(value.lower().replace("-", " ").split()) if isinstance(value, str) else ""


def _numbers(given: Any, limits: Mapping[str, float]) -> Metrics | None:
    if not isinstance(given, dict) or not given.keys() <= limits.keys():
        return None
    numbers = {name: number_within(value, -limits[name], limits[name]) for name, value in given.items()}
    return None if None in numbers.values() else {name: value or 0.0 for name, value in numbers.items()}
