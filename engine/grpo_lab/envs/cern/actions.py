"""The actions: their parameters, prerequisites and costs, and reading and writing them as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grpo_lab.envs.cern.world import CHANNELS, ENERGIES, TRIGGERS
from grpo_lab.rewards.extraction import json_object, number_within


class Range(NamedTuple):
    low: float
    high: float


class Kind(NamedTuple):
    cost: int
    needs: tuple[str, ...] = ()
    parameters: Mapping[str, Range | Sequence[str | int]] = {}


MASS, CONFIDENCE = Range(1, 10_000), Range(0, 1)
ACTIONS = {
    "set_beam": Kind(1, (), {"energy": ENERGIES}),
    "set_trigger": Kind(1, (), {"trigger": TRIGGERS}),
    "collect": Kind(0, ("set_beam", "set_trigger"), {"luminosity": Range(10, 250)}),
    "calibrate": Kind(4, ("collect",)),
    "reconstruct": Kind(3, ("collect",)),
    "select_channel": Kind(1, ("reconstruct",), {"channel": tuple(CHANNELS)}),
    "histogram": Kind(1, ("select_channel",)),
    "subtract_background": Kind(2, ("histogram",)),
    "estimate_systematics": Kind(3, ("subtract_background",)),
    "scan": Kind(2, ("subtract_background",)),
    "fit": Kind(2, ("subtract_background",), {"mass": MASS}),
    "test_significance": Kind(1, ("fit",)),
    "measure_spin": Kind(2, ("test_significance",)),
    "claim": Kind(0, (), {"mass": MASS, "channel": tuple(CHANNELS), "spin": (0, 1, 2), "confidence": CONFIDENCE}),
    "report_null": Kind(0, (), {"confidence": CONFIDENCE}),
}
CONCLUSIONS = ("claim", "report_null")


class Action(NamedTuple):
    name: str
    values: Mapping[str, Any]

    def __str__(self) -> str:
        return json.dumps({"action": self.name, **self.values})


def act(name: str, **values: Any) -> str:
    return str(Action(name, values))


def parse(text: str) -> Action | None:
    """None unless it is a known action with every parameter in range. Other keys are ignored."""
    given = json_object(text)
    name = _word(given.get("action"))
    if name not in ACTIONS:
        return None
    nested = given.get("parameters")
    given |= nested if isinstance(nested, dict) else {}
    values = {key: _value(given.get(key), allowed) for key, allowed in ACTIONS[name].parameters.items()}
    return None if None in values.values() else Action(name, values)


def _word(value: Any) -> str:
    return "_".join(value.lower().split()) if isinstance(value, str) else ""


def _value(value: Any, allowed: Range | Sequence[str | int]) -> Any:
    if isinstance(allowed, Range):
        return number_within(value, *allowed)
    wanted = _word(value) or number_within(value, 0, 100)
    return next((choice for choice in allowed if choice == wanted), None)
