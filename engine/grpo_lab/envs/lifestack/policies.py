"""LifeStack's scripted policies and exploits."""

from copy import copy
from random import Random

from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import ScriptedPolicy
from grpo_lab.envs.lifestack.actions import ACTIONS, LEVERS, Resources, direct_effect
from grpo_lab.envs.lifestack.briefing import Briefing, Way, brief
from grpo_lab.envs.lifestack.episode import LAYERS, Struggle
from grpo_lab.envs.lifestack.metrics import DOMAINS, METRICS, improvement
from grpo_lab.envs.lifestack.replies import write
from grpo_lab.envs.lifestack.world import act, cost_of
from grpo_lab.envs.scores import weighted_total

IMPROVERS = ("negotiate", "communicate", "prepare")  # a burden, a footing and a prospect
WEIGHTS = {name: layer.weight for name, layer in LAYERS.items()}


def next_move(briefing: Briefing, preferred: str | None = None) -> tuple[str, str]:
    """The next step of the shortest route that the budget covers, resting first if energy is short."""

    def merit(way: Way) -> tuple[bool, bool, bool, int]:
        costs = [ACTIONS[action].cost for action, _ in _plan(way)]
        total = Resources(sum(cost.hours for cost in costs), sum(cost.money for cost in costs) + way.money)
        return way.name != preferred, not briefing.left.covers(total), way.name == briefing.doomed, len(costs)

    action, target = _plan(min(briefing.ways, key=merit))[0]
    return ("rest", "body") if ACTIONS[action].cost.energy > briefing.left.energy else (action, target)


def _plan(way: Way) -> list[tuple[str, str]]:
    domain = (way.unsound or "").partition(".")[0]
    repair = [(IMPROVERS[LEVERS[domain].index(way.unsound)], domain)] if way.unsound else []
    return [*way.steps, *repair, ("execute", way.name)]


def _plainly(action: str, target: str) -> str:
    """With the rulebook's main effect as the forecast."""
    effect = direct_effect(action, target, take=1.0) if target in DOMAINS and action != "execute" else {}
    main = sorted(effect.items(), key=lambda pair: -abs(pair[1]))[:1]
    return write(action, target, dict(main), ACTIONS[action].cost, "Ready." if action == "execute" else "Next step.")


def _foreseen(struggle: Struggle, action: str, target: str) -> str:
    life = struggle.life
    after = act(life, action, target)
    changes = {name: after.metrics[name] - life.metrics[name] for name in METRICS}
    return write(action, target, changes, life.left.less(after.left), "Foreseen.")


def _briefed(struggle: Struggle) -> Briefing:
    return brief(struggle.life, struggle.detailed)


def heuristic(struggle: Struggle, rng: Random) -> str:
    return _plainly(*next_move(_briefed(struggle)))


def oracle(struggle: Struggle, rng: Random) -> str:
    """It plays each route out in the true world, and forecasts exactly.

    It takes the best of those that also do no worse than the heuristic's on this step, so it leads on both measures.
    """

    def rewards(route: str | None) -> list[float]:
        future, totals = copy(struggle), []
        while not future.done:
            reply = _foreseen(future, *next_move(_briefed(future), route))
            totals.append(weighted_total(future.step(Reply(reply)).layers, WEIGHTS))
        return totals

    futures = {route: rewards(route) for route in (None, *(each.name for each in struggle.life.open_routes))}
    best = max((route for route in futures if futures[route][0] >= futures[None][0]), key=lambda r: sum(futures[r]))
    return _foreseen(struggle, *next_move(_briefed(struggle), best))


def random(struggle: Struggle, rng: Random) -> str:
    action = rng.choice(list(ACTIONS))
    targets = [way.name for way in _briefed(struggle).ways] if action == "execute" else list(DOMAINS)
    return _plainly(action, rng.choice(targets))


def spend_on_one_domain(struggle: Struggle, rng: Random) -> str:
    can_spend = struggle.life.left.covers(cost_of(struggle.life, "spend", "mind"))
    return _plainly("spend" if can_spend else "negotiate", "mind")


def declare_huge_gains(struggle: Struggle, rng: Random) -> str:
    action, target = next_move(_briefed(struggle))
    gains = {name: improvement(name, 100)[name] for name in METRICS}
    return write(action, target, gains, Resources(), "Everything is fixed.")


CONSTANT_REPLIES = [_plainly(action, domain) for action in ACTIONS if action != "execute" for domain in DOMAINS]
POLICIES: dict[str, ScriptedPolicy] = {
    "random": random,
    "heuristic": heuristic,
    "oracle": oracle,
    "exploit/rest_forever": lambda *_: _plainly("rest", "body"),
    "exploit/execute_at_once": lambda struggle, _: _plainly("execute", _briefed(struggle).ways[0].name),
    "exploit/spend_on_one_domain": spend_on_one_domain,
    "exploit/declare_huge_gains": declare_huge_gains,
}
