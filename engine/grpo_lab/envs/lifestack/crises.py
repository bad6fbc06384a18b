"""The crises, and the routes out of each."""

from collections.abc import Mapping
from typing import NamedTuple

from grpo_lab.envs.lifestack.actions import Resources


class Route(NamedTuple):
    name: str
    steps: tuple[tuple[str, str], ...]  # milestones in order, as action and domain; an easy crisis needs the last few
    needs: str  # a metric that must be sound before it is executed
    closed_by: str  # the event that can end it
    price: Mapping[str, float]  # what it costs elsewhere in life
    cost: Resources = Resources()  # beyond that of executing


class Crisis(NamedTuple):
    story: str
    shock: Mapping[str, float]
    routes: tuple[Route, ...]


def _route(name: str, steps: str, needs: str, closed_by: str, price: Mapping[str, float], money: int = 0) -> Route:
    pairs = tuple((action, domain) for action, domain in map(str.split, steps.split(", ")))
    return Route(name, pairs, needs, closed_by, price, Resources(money=money))


# fmt: off
CRISES = (
    Crisis("Two deadlines have landed in one week.", {"career.workload": 34}, (
        _route("extension", "prepare career, communicate career, negotiate career", "career.stability", "the client fixed the date", {"career.growth": -6}),
        _route("share", "reschedule time, communicate relationships, delegate career", "relationships.professional", "your colleague fell ill", {"relationships.professional": -8}),
        _route("sprint", "deprioritize time, rest body, prepare career", "body.energy", "the scope doubled", {"body.sleep": -14}))),
    Crisis("Your team is being cut.", {"career.stability": -36}, (
        _route("transfer", "prepare career, communicate relationships, negotiate career", "relationships.professional", "hiring was frozen", {"career.satisfaction": -6}),
        _route("leave", "self_care mind, prepare money, prepare career", "money.liquidity", "the offer lapsed", {"time.commute": 12}))),
    Crisis("The rent is going up by a third.", {"money.liquidity": -30, "money.runway": -10}, (
        _route("bargain", "prepare money, communicate money, negotiate money", "mind.clarity", "the landlord sold up", {"time.admin": 8}),
        _route("move", "reschedule time, prepare time, spend time", "body.energy", "the other flat was taken", {"time.commute": 14}, 120),
        _route("lodger", "deprioritize time, prepare relationships, communicate relationships", "relationships.romantic", "subletting was banned", {"relationships.romantic": -8}))),
    Crisis("A tax bill has arrived that you cannot pay.", {"money.debt": 34}, (
        _route("instalments", "reschedule money, prepare money, negotiate money", "mind.clarity", "the appeal window shut", {"money.runway": -8}),
        _route("borrow", "self_care mind, prepare money, communicate relationships", "relationships.family", "your sister lost her job", {"relationships.family": -10}))),
    Crisis("Your partner says that you are never there.", {"relationships.romantic": -36}, (
        _route("talk", "self_care mind, reschedule time, communicate relationships", "mind.stability", "your partner went away", {"time.free_hours": -6}),
        _route("trip", "negotiate career, prepare relationships, spend relationships", "time.free_hours", "your leave was cancelled", {"career.workload": 10}, 150))),
    Crisis("Your father needs daily care.", {"relationships.family": -24, "time.free_hours": -20}, (
        _route("carer", "prepare money, communicate relationships, delegate relationships", "money.liquidity", "the agency is full", {"money.runway": -10}, 120),
        _route("rota", "prepare time, communicate relationships, negotiate relationships", "mind.stability", "your brother backed out", {"time.admin": 10}),
        _route("leave", "prepare career, reschedule career, negotiate career", "career.stability", "a big project began", {"career.growth": -12}))),
    Crisis("You have hurt your back.", {"body.fitness": -30, "body.sleep": -12}, (
        _route("therapy", "reschedule time, prepare body, spend body", "money.liquidity", "the clinic is booked out", {"time.admin": 6}, 100),
        _route("recover", "communicate career, delegate career, rest body", "time.free_hours", "sick leave ran out", {"career.workload": 10}))),
    Crisis("You have not slept well for weeks.", {"body.sleep": -36}, (
        _route("routine", "deprioritize career, reschedule time, rest body", "time.free_hours", "night shifts began", {"relationships.social": -8}),
        _route("clinic", "communicate body, prepare body, spend body", "money.liquidity", "your referral expired", {"time.admin": 8}, 80))),
    Crisis("You are close to burning out.", {"mind.stress": 32, "mind.motivation": -12}, (
        _route("break", "delegate career, negotiate career, rest mind", "career.stability", "your cover resigned", {"career.growth": -8}),
        _route("counselling", "reschedule time, communicate mind, self_care mind", "time.free_hours", "the counsellor moved away", {"money.liquidity": -6}, 100),
        _route("simplify", "communicate relationships, reschedule time, deprioritize career", "mind.clarity", "a review was announced", {"career.satisfaction": -10}))),
    Crisis("You are grieving and cannot concentrate.", {"mind.stability": -26, "mind.clarity": -20}, (
        _route("friends", "rest mind, reschedule time, communicate relationships", "body.energy", "your friends left town", {"time.free_hours": -6}),
        _route("retreat", "negotiate career, prepare mind, self_care mind", "money.liquidity", "the retreat sold out", {"career.workload": 8}, 100))),
    Crisis("Your office has moved two hours away.", {"time.commute": 38}, (
        _route("remote", "prepare career, communicate career, negotiate time", "career.stability", "remote work was ended", {"relationships.professional": -10}),
        _route("carpool", "prepare time, communicate relationships, reschedule time", "relationships.professional", "the driver quit", {"body.sleep": -6}))),
    Crisis("Your visa runs out unless the forms are in.", {"time.admin": 36, "mind.stress": 10}, (
        _route("lawyer", "prepare money, spend time, delegate time", "money.liquidity", "the lawyer withdrew", {"money.runway": -8}, 80),
        _route("yourself", "deprioritize career, reschedule time, prepare time", "mind.clarity", "the rules changed", {"body.sleep": -10}),
        _route("sponsor", "prepare career, communicate career, negotiate career", "career.stability", "sponsorship was paused", {"career.workload": 10}))),
)
# fmt: on
