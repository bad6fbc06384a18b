"""What each action costs, and what it does for an average person."""

from collections.abc import Mapping
from typing import NamedTuple

from grpo_lab.envs.lifestack.metrics import improvement


class Resources(NamedTuple):
    hours: float = 0
    money: float = 0
    energy: float = 0

    def less(self, cost: "Resources") -> "Resources":
        return Resources(*(have - spent for have, spent in zip(self, cost, strict=True)))

    def covers(self, cost: "Resources") -> bool:
        return min(self.less(cost)) >= 0


class Kind(NamedTuple):
    cost: Resources
    lever: int | None = None  # which of the target domain's three it improves
    points: float = 0
    side_effects: Mapping[str, float] = {}


BUDGET = Resources(20, 500, 100)
BURDEN, FOOTING, PROSPECT = range(3)
LEVERS = {
    "career": ("career.workload", "career.stability", "career.growth"),
    "money": ("money.debt", "money.liquidity", "money.health"),
    "relationships": ("relationships.family", "relationships.romantic", "relationships.professional"),
    "body": ("body.sleep", "body.energy", "body.fitness"),
    "mind": ("mind.stress", "mind.stability", "mind.clarity"),
    "time": ("time.admin", "time.free_hours", "time.commute"),
}
ACTIONS = {
    "negotiate": Kind(Resources(2, 0, 15), BURDEN, 14, {"relationships.professional": -3}),
    "communicate": Kind(Resources(2, 0, 10), FOOTING, 10),
    "delegate": Kind(Resources(1, 80, 5), BURDEN, 12, {"money.liquidity": -3}),
    "spend": Kind(Resources(1, 150, 0), FOOTING, 16, {"money.debt": 6}),
    "reschedule": Kind(Resources(1, 0, 5), BURDEN, 8, {"time.admin": 5}),
    "rest": Kind(Resources(3, 0, -20), BURDEN, 6, {"body.energy": 8, "career.workload": 3}),
    "deprioritize": Kind(Resources(1, 0, 0), PROSPECT, -6, {"time.free_hours": 10, "mind.stress": -5}),
    "prepare": Kind(Resources(3, 0, 15), PROSPECT, 12),
    "self_care": Kind(Resources(2, 30, -10), FOOTING, 9, {"mind.stress": -4}),
    "inspect": Kind(Resources(1, 0, 0)),
    "execute": Kind(Resources(2, 0, 10)),
}


def direct_effect(action: str, domain: str, take: float) -> dict[str, float]:
    """`take` is how well the action suits the person. Side effects are the same for everyone."""
    kind, changes = ACTIONS[action], dict(ACTIONS[action].side_effects)
    if kind.lever is not None:
        for name, change in improvement(LEVERS[domain][kind.lever], kind.points * take).items():
            changes[name] = changes.get(name, 0.0) + change
    return changes
