"""Rhythm's dynamics: a week of one person's life. Pure functions of immutable states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from grpo_lab.core.seeds import seeded

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
SLOTS = ("morning", "afternoon", "evening", "night")
WEEK = len(DAYS) * len(SLOTS)
METERS = ("energy", "focus", "progress", "calm", "connection")
Meters = tuple[float, ...]  # in METERS' order, each 0-1


class Profile(NamedTuple):
    sociability: float
    morning: float
    drive: float


class Action(NamedTuple):
    points: tuple[int, ...]  # on each meter, of 100, for an average person
    social: float = 0.0  # how far sociability scales the gains
    effort: float = 0.0  # how far work drive does
    by_slot: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)


DAYTIME = (1.0, 1.0, 1.0, 0.7)
ACTIONS = {
    "work": Action((-7, -5, 30, -3, 0), effort=1.0, by_slot=DAYTIME),
    "chores": Action((-4, 0, 16, 5, 0), effort=0.6),
    "study": Action((-5, 17, 10, -2, 0), effort=0.8),
    "sleep": Action((28, 4, -2, 0, -2), by_slot=(0.8, 0.8, 1.0, 1.2)),
    "exercise": Action((3, 23, -2, 2, 0), by_slot=DAYTIME),
    "meditate": Action((0, 4, -2, 24, -2), social=-0.4),
    "family": Action((-3, 0, -2, 6, 20), social=0.8),
    "friends": Action((-5, -3, -2, 0, 30), social=1.0, by_slot=(0.7, 1.0, 1.1, 1.0)),
    "hobby": Action((5, 2, -2, 17, 0), social=-0.7),
    "screen": Action((13, -5, -2, 8, 0), social=-0.4, effort=-0.5),
}
EVENTS = {
    "deadline": (0, 0, -25, -10, 0),
    "argument": (0, 0, 0, -15, -20),
    "illness": (-28, -8, 0, 0, 0),
    "noise": (0, -22, 0, -12, 0),
    "praise": (0, 0, 15, 10, 0),
    "visit": (-5, 0, 0, 0, 20),
}
PERSONAS = (Profile(0.2, 0.9, 0.6), Profile(0.9, 0.4, 0.3), Profile(0.4, 0.2, 0.9))

EARLINESS = (1.0, 0.0, -0.4, -1.0)  # how far morning preference scales gains, by slot
TRAIT_STRENGTH = 1.2
FIT_NOISE = 0.05
DECAY = 0.035
EVENT_CHANCE = 0.2
REPEAT_WINDOW = 3
REPEAT_FACTOR = 0.7
CHANGE_REWARD = 10.0
LEVEL_REWARD = 1.0
NEUTRAL_WELLBEING = 0.75
WORST_REWARD = -1.0


class Moment(NamedTuple):
    """A past slot: what was done, and its gains as a multiple of an average person's."""

    step: int
    action: str | None
    fit: float


@dataclass(frozen=True)
class State:
    seed: int
    profile: Profile
    meters: Meters
    event: str | None = None
    past: tuple[Moment, ...] = ()

    @property
    def step(self) -> int:
        return len(self.past)


def in_unseen_region(profile: Profile) -> bool:
    """People who are extreme in all three traits, whom no training problem has."""
    return all(abs(trait - 0.5) > 0.3 for trait in profile)


def opening_state(seed: int, profile_mode: str) -> State:
    rng = seeded("rhythm", seed)
    meters = tuple(rng.uniform(0.2, 0.9) for _ in METERS)
    if profile_mode == "personas":
        return State(seed, rng.choice(PERSONAS), meters)
    while True:
        profile = Profile(rng.random(), rng.random(), rng.random())
        if in_unseen_region(profile) == (profile_mode == "unseen"):
            return State(seed, profile, meters)


def trait_loads(action: str, slot: int) -> tuple[float, float, float]:
    """How far each trait, in Profile's order, scales this action's gains in this slot."""
    earliness = -EARLINESS[slot] if action == "sleep" else EARLINESS[slot]
    return ACTIONS[action].social, earliness, ACTIONS[action].effort


def wellbeing(meters: Meters, profile: Profile) -> float:
    """0-1. Shortfalls are squared, so the neediest meter is the one most worth filling."""
    weights = (
        1.0,
        0.8 + 0.4 * profile.morning,
        0.6 + 0.8 * profile.drive,
        1.3 - 0.6 * profile.drive,
        0.6 + 0.8 * profile.sociability,
    )
    return 1 - sum(weight * (1 - meter) ** 2 for weight, meter in zip(weights, meters, strict=True)) / sum(weights)


def advance(state: State, action: str | None) -> tuple[State, float]:
    """Live one slot, idly if `action` is None. Returns the next state and the reward."""
    # Drawn in the same order whatever the action, so that every policy meets the same events.
    rng = seeded("rhythm", state.seed, state.step)
    noise = rng.gauss(0, FIT_NOISE)
    event = rng.choice(list(EVENTS)) if rng.random() < EVENT_CHANCE else None

    fit, changes = (1.0, [0.0] * len(METERS)) if action is None else _effect(state, action, noise)
    lived = _shifted(state.meters, [change - DECAY for change in changes])
    before, after = wellbeing(state.meters, state.profile), wellbeing(lived, state.profile)
    reward = CHANGE_REWARD * (after - before) + LEVEL_REWARD * (after - NEUTRAL_WELLBEING)

    meters = _shifted(lived, [points / 100 for points in EVENTS[event]]) if event else lived
    following = replace(state, meters=meters, event=event, past=(*state.past, Moment(state.step, action, fit)))
    return following, WORST_REWARD if action is None else max(WORST_REWARD, reward)


def _effect(state: State, action: str, noise: float) -> tuple[float, list[float]]:
    slot = state.step % len(SLOTS)
    lean = sum(load * (trait - 0.5) for load, trait in zip(trait_loads(action, slot), state.profile, strict=True))
    fit = max(0.1, 1 + TRAIT_STRENGTH * lean + noise)
    return fit, changes_from(action, slot, [moment.action for moment in state.past], fit)


def changes_from(action: str, slot: int, earlier: Sequence[str | None], fit: float) -> list[float]:
    gain = fit * ACTIONS[action].by_slot[slot] * REPEAT_FACTOR ** earlier[-REPEAT_WINDOW:].count(action)
    return [points / 100 * (gain if points > 0 else 1) for points in ACTIONS[action].points]


def _shifted(meters: Meters, changes: list[float]) -> Meters:
    return tuple(min(1.0, max(0.0, meter + change)) for meter, change in zip(meters, changes, strict=True))
