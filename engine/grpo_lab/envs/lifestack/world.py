"""LifeStack's dynamics. The world decides every effect; pure functions of immutable states."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from grpo_lab.core.seeds import seeded
from grpo_lab.envs.lifestack.actions import ACTIONS, BUDGET, Resources, direct_effect
from grpo_lab.envs.lifestack.crises import CRISES, Crisis, Route
from grpo_lab.envs.lifestack.metrics import METRICS, Metrics, goodness, improvement, spread, wellbeing

MAX_STEPS = 8
IDLE_STEPS = 5
FESTERING = 0.15  # of the shock, at each idle step while the crisis stands
RELIEF = 0.8  # of the shock, that a route undoes
NEGLECTED = 35  # a metric below this slips further when left alone
TAKE = (0.6, 1.4)


class Level(NamedTuple):
    shock: float
    milestones: int
    effort: float  # that a milestone takes, where an action gives its take
    sound: int  # the least that a route's precondition accepts
    event_chance: float


LEVELS = {
    1: Level(0.7, 1, 0.0, 0, 0.0),
    2: Level(0.85, 2, 0.0, 40, 0.3),
    3: Level(1.0, 2, 0.75, 50, 0.6),
    4: Level(1.15, 3, 0.8, 52, 0.8),
    5: Level(1.3, 3, 0.95, 55, 1.0),
}


class Event(NamedTuple):
    step: int  # it happens once this many are done
    route: str


@dataclass(frozen=True)
class Life:
    crisis: Crisis
    difficulty: int
    persona: Mapping[str, float]  # how well each action takes
    event: Event | None
    metrics: Metrics
    before: Metrics  # the last step, or the crisis
    left: Resources = BUDGET
    step: int = 0
    reached: Mapping[str, int] = field(default_factory=dict)  # milestones, by route
    effort: Mapping[str, float] = field(default_factory=dict)  # towards each route's next one
    inspected: bool = False
    solved_by: str | None = None
    remark: str = ""  # on the last action

    @property
    def level(self) -> Level:
        return LEVELS[self.difficulty]

    @property
    def shock(self) -> Metrics:
        return {name: change * self.level.shock for name, change in self.crisis.shock.items()}

    @property
    def is_over(self) -> bool:
        return self.solved_by is not None or self.step >= MAX_STEPS

    @property
    def closed(self) -> str | None:
        return self.event.route if self.event and self.step >= self.event.step else None

    @property
    def open_routes(self) -> list[Route]:
        return [route for route in self.crisis.routes if route.name != self.closed]

    def steps_left_on(self, route: Route) -> tuple[tuple[str, str], ...]:
        return route.steps[-self.level.milestones :][self.reached.get(route.name, 0) :]

    def is_unsound_for(self, route: Route) -> bool:
        return goodness(self.metrics, route.needs) < self.level.sound


def opening(seed: int, difficulty: int | None) -> Life:
    rng = seeded("lifestack", seed)
    crisis, drawn = rng.choice(CRISES), rng.choice(list(LEVELS))
    persona = {action: rng.uniform(*TAKE) for action in ACTIONS}
    calm = {name: abs(100 * (improvement(name, 1)[name] < 0) - rng.uniform(45, 75)) for name in METRICS}
    event, luck = Event(rng.randint(1, 3), rng.choice(crisis.routes).name), rng.random()
    difficulty = difficulty or drawn
    life = Life(crisis, difficulty, persona, event if luck < LEVELS[difficulty].event_chance else None, calm, calm)
    return replace(life, metrics=spread(calm, life.shock))


def cost_of(life: Life, action: str, target: str) -> Resources:
    extra = [route.cost for route in life.crisis.routes if action == "execute" and route.name == target]
    return Resources(*map(sum, zip(ACTIONS[action].cost, *extra, strict=True)))


def act(life: Life, action: str | None, target: str) -> Life:
    """`target` is a domain or, to execute, an open route. No action, like a refused one, only uses up a step."""
    waited = replace(life, step=life.step + 1, before=life.metrics)
    if action is None:
        return replace(waited, remark="that was not a valid action")
    if not life.left.covers(cost := cost_of(life, action, target)):
        return replace(waited, remark=f"you cannot afford to {action}")
    left = life.left.less(cost)
    paid = replace(waited, left=left._replace(energy=min(BUDGET.energy, left.energy)), remark="")
    if action == "execute":
        route = next(route for route in life.open_routes if route.name == target)
        if life.steps_left_on(route) or life.is_unsound_for(route):
            return replace(waited, remark=f"{target} is not ready")
        relieved = spread(life.metrics, {name: -RELIEF * change for name, change in life.shock.items()})
        return replace(paid, metrics=spread(relieved, route.price), solved_by=target)
    if action == "inspect":
        return replace(paid, inspected=True)
    take, reached, effort, remark = life.persona[action], dict(life.reached), dict(life.effort), ""
    for route in life.open_routes:
        if life.steps_left_on(route)[:1] == ((action, target),):
            effort[route.name] = effort.get(route.name, 0.0) + take
            if effort[route.name] >= life.level.effort:
                reached[route.name], effort[route.name] = reached.get(route.name, 0) + 1, 0.0
            else:
                remark = "that was not enough yet"
    metrics = spread(life.metrics, direct_effect(action, target, take))
    return replace(paid, metrics=metrics, reached=reached, effort=effort, remark=remark)


def drift(life: Life) -> float:
    """The change in wellbeing over some idle steps: a standing crisis festers, and what was neglected slips."""
    metrics = life.metrics
    for _ in range(IDLE_STEPS):
        changes = {} if life.solved_by else {name: FESTERING * change for name, change in life.shock.items()}
        for name in METRICS:
            if goodness(metrics, name) < NEGLECTED:
                changes[name] = changes.get(name, 0.0) + improvement(name, -2)[name]
        metrics = spread(metrics, changes)
    return wellbeing(metrics) - wellbeing(life.metrics)
