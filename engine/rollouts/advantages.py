"""How much better each rollout did than its group."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.rollouts.collector import Group

EPSILON = 1e-4  # TRL's guard against dividing by no deviation
Floats = NDArray[np.float64]


def layer_scores(groups: Sequence[Group], names: Sequence[str]) -> Floats:
    """[groups, samples, layers], with NaN where a layer does not apply."""
    layers = [[rollout.layers for rollout in group.rollouts] for group in groups]
    return np.array([[[each.get(name) for name in names] for each in group] for group in layers], dtype=float)


def advantages(groups: Sequence[Group], weights: Mapping[str, float], scale: str) -> Floats:
    """[groups, samples]. A missing score takes its group's mean, so it gives no advantage."""
    scores = np.ma.masked_invalid(layer_scores(groups, list(weights)))
    group_means = scores.mean(axis=1, keepdims=True).filled(0.0)
    totals = np.where(scores.mask, group_means, scores.data) @ np.array(list(weights.values()))
    centred = totals - totals.mean(axis=1, keepdims=True)
    centred[np.isclose(totals, totals[:, :1], rtol=1e-12, atol=1e-12).all(axis=1)] = 0.0  # no rounding noise
    if scale == "none":
        return centred
    return centred / (totals.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True) + EPSILON)
