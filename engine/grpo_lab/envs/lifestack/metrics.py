"""A life as 23 metrics from 0 to 100, and the edges along which a large change spreads."""

from collections.abc import Mapping
from statistics import fmean

DOMAINS = {
    "career": ("satisfaction", "workload", "stability", "growth"),
    "money": ("liquidity", "debt", "runway", "health"),
    "relationships": ("romantic", "family", "social", "professional"),
    "body": ("energy", "fitness", "sleep", "nutrition"),
    "mind": ("stress", "clarity", "motivation", "stability"),
    "time": ("free_hours", "commute", "admin"),
}
METRICS = tuple(f"{domain}.{name}" for domain, names in DOMAINS.items() for name in names)
HIGHER_IS_WORSE = frozenset({"career.workload", "money.debt", "mind.stress", "time.commute", "time.admin"})
EDGES: Mapping[str, Mapping[str, float]] = {
    "career.workload": {"mind.stress": 0.7, "time.free_hours": -0.6},
    "career.satisfaction": {"mind.motivation": 0.5},
    "career.stability": {"mind.stress": -0.45, "money.runway": 0.4},
    "career.growth": {"career.satisfaction": 0.4},
    "money.liquidity": {"mind.stress": -0.4, "money.runway": 0.55},
    "money.debt": {"mind.stress": 0.65, "money.health": -0.5},
    "money.runway": {"mind.stability": 0.3},
    "relationships.romantic": {"mind.stability": 0.5},
    "relationships.family": {"mind.stability": 0.4},
    "relationships.social": {"mind.motivation": 0.3},
    "relationships.professional": {"career.growth": 0.45},
    "body.energy": {"mind.motivation": 0.4, "career.growth": 0.2},
    "body.fitness": {"body.energy": 0.4},
    "body.sleep": {"mind.clarity": 0.6, "body.energy": 0.55},
    "body.nutrition": {"body.energy": 0.35},
    "mind.stress": {"body.sleep": -0.55, "relationships.romantic": -0.3, "mind.stability": -0.4},
    "mind.clarity": {"career.satisfaction": 0.3},
    "mind.motivation": {"body.fitness": 0.3},
    "mind.stability": {"relationships.family": 0.25},
    "time.free_hours": {"relationships.social": 0.45, "body.nutrition": 0.25},
    "time.commute": {"time.free_hours": -0.5},
    "time.admin": {"mind.clarity": -0.35, "time.free_hours": -0.4},
}
DAMPING = 0.6  # a hop
LARGE_CHANGE = 4.0  # a smaller one does not spread
Metrics = Mapping[str, float]


def goodness(metrics: Metrics, name: str) -> float:
    return 100 - metrics[name] if name in HIGHER_IS_WORSE else metrics[name]


def improvement(name: str, points: float) -> dict[str, float]:
    """As a change to the metric, which is a fall where higher is worse."""
    return {name: -points if name in HIGHER_IS_WORSE else points}


def spread(metrics: Metrics, changes: Metrics) -> dict[str, float]:
    """The metrics after these changes and their cascade. Only what really moved a metric is passed on."""
    after, wave = dict(metrics), dict(changes)
    while wave:  # it ends, as each hop is damped and a small change stops
        following: dict[str, float] = {}
        for name, change in wave.items():
            moved = min(100.0, max(0.0, after[name] + change)) - after[name]
            after[name] += moved
            for target, weight in EDGES.get(name, {}).items() if abs(moved) >= LARGE_CHANGE else ():
                following[target] = following.get(target, 0.0) + moved * weight * DAMPING
        wave = following
    return after


def domain_levels(metrics: Metrics) -> dict[str, float]:
    return {domain: fmean(goodness(metrics, f"{domain}.{name}") for name in names) for domain, names in DOMAINS.items()}


def wellbeing(metrics: Metrics) -> float:
    """0-100. Shortfalls are squared, so wrecking one domain costs more than polishing another earns."""
    shortfalls = []
    for domain, names in DOMAINS.items():
        shortfalls.append(fmean((100 - goodness(metrics, f"{domain}.{name}")) ** 2 for name in names))
    return 100 - fmean(shortfalls) / 100
