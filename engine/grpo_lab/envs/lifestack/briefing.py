"""All that a LifeStack policy sees. The prompt prints every field of a briefing, and the heuristic gets no more."""

from typing import NamedTuple

from grpo_lab.envs.lifestack.actions import ACTIONS, LEVERS, Resources
from grpo_lab.envs.lifestack.metrics import DOMAINS, HIGHER_IS_WORSE, METRICS, goodness
from grpo_lab.envs.lifestack.replies import write
from grpo_lab.envs.lifestack.world import MAX_STEPS, Life

WORST_SHOWN = 2
TASK = (
    "Resolve the crisis without wrecking the rest of your life. Take a route's steps in order, then execute it by "
    "name. Reply with one JSON object that also forecasts the effect, like "
    f"{write('negotiate', 'career', {'career.workload': -14}, ACTIONS['negotiate'].cost, 'Next step.')}\n"
    f"Actions: {', '.join(ACTIONS)}. Domains: {', '.join(DOMAINS)}."
)


def _rule(action: str) -> str:
    kind = ACTIONS[action]
    parts = [f"- {action}: costs " + ", ".join(f"{amount:g}" for amount in kind.cost)]
    if kind.lever is not None:
        lever = ("burden", "footing", "prospect")[kind.lever]
        parts.append(f"{lever} {kind.points:+g}")
    parts += [f"{metric} {change:+g}" for metric, change in kind.side_effects.items()]
    return "; ".join(parts)


RULEBOOK = "\n".join(
    [
        f"Metrics run from 0 to 100. Higher is worse for {', '.join(sorted(HIGHER_IS_WORSE))}. A large change spreads "
        "to other metrics. An event may close a route. Some actions suit you badly, and have to be repeated; inspect "
        "shows which, and any route that is about to close. Each domain has a burden, a footing and a prospect:",
        *(f"- {', '.join(levers)}" for levers in LEVERS.values()),
        "An action costs hours, dollars and energy, and improves one of its domain's three:",
        *map(_rule, ACTIONS),
    ]
)


class Way(NamedTuple):
    """An open route, and what it still takes."""

    name: str
    steps: tuple[tuple[str, str], ...]
    unsound: str | None  # a metric that has to improve first
    money: float


class Briefing(NamedTuple):
    story: str
    ways: list[Way]
    news: list[str]
    doomed: str | None  # the route that is about to close, once inspected
    metrics: dict[str, int]  # the worst few, or all
    steps_left: int
    left: Resources


def brief(life: Life, detailed: bool) -> Briefing:
    news = [f"{route.name} is closed: {route.closed_by}" for route in life.crisis.routes if route.name == life.closed]
    if life.inspected:
        ranked = sorted((name for name in ACTIONS if ACTIONS[name].lever is not None), key=life.persona.__getitem__)
        news.append(f"{' and '.join(ranked[:2])} suit you least")
    shown = METRICS if detailed else sorted(METRICS, key=lambda name: goodness(life.metrics, name))[:WORST_SHOWN]
    return Briefing(
        story=life.crisis.story,
        ways=[
            Way(
                route.name,
                life.steps_left_on(route),
                route.needs if life.is_unsound_for(route) else None,
                route.cost.money,
            )
            for route in life.open_routes
        ],
        news=news + [life.remark] * bool(life.remark),
        doomed=life.event.route if life.inspected and life.event and not life.closed else None,
        metrics={name: round(life.metrics[name]) for name in shown},
        steps_left=MAX_STEPS - life.step,
        left=life.left,
    )


def render(briefing: Briefing, detailed: bool) -> str:
    news = briefing.news + [f"{briefing.doomed} is about to close"] * bool(briefing.doomed)
    hours, money, energy = briefing.left
    metrics = ", ".join(f"{name} {value}" for name, value in briefing.metrics.items())
    lines = [
        TASK,
        RULEBOOK if detailed else "",
        f"Crisis: {briefing.story}",
        f"{'Metrics' if detailed else 'Worst'}: {metrics}",
        f"Left: {briefing.steps_left} steps, {hours:g} hours, ${money:g}, {energy:g} energy",
        f"News: {'; '.join(news)}" if news else "",
        *(f"Route {way.name}{f' (${way.money:g})' if way.money else ''}: {_remaining(way)}" for way in briefing.ways),
    ]
    return "\n".join(filter(None, lines))


def _remaining(way: Way) -> str:
    return ", ".join([*map(" ".join, way.steps), *([f"improve {way.unsound}"] if way.unsound else [])]) or "ready"
