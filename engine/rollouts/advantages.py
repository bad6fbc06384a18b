"""How much better each rollout did than its group, and which layers made the difference."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.rollouts.collector import Group

EPSILON = 1e-4  # TRL's guard against dividing by no deviation
Floats = NDArray[np.float64]


def layer_scores(groups: Sequence[Group], names: Sequence[str]) -> np.ma.MaskedArray:
    """[groups, samples, layers], masked where a layer does not apply."""
    layers = [[rollout.layers for rollout in group.rollouts] for group in groups]
    scores = [[[each.get(name) for name in names] for each in group] for group in layers]
    return np.ma.masked_invalid(np.array(scores, dtype=float))


def layer_spreads(groups: Sequence[Group], names: Sequence[str]) -> Floats:
    """[layers]: the mean deviation within a group. Differences between groups teach nothing."""
    return _centred(_filled_scores(groups, names)).std(axis=1, ddof=1).mean(axis=0)


def advantages(groups: Sequence[Group], weights: Mapping[str, float], scale: str) -> Floats:
    """[groups, samples]."""
    totals = _weighted_scores(groups, weights).sum(axis=2)
    return _centred(totals) / _divisor(totals, scale)


def advantage_shares(groups: Sequence[Group], weights: Mapping[str, float], scale: str) -> Floats:
    """[layers]: each one's part of the advantages, projected on the whole. NaN if there is no advantage.

    The parts add up to the advantages, so the shares add up to 1. One that pulls against the rest is negative.
    """
    weighted = _weighted_scores(groups, weights)
    parts = _centred(weighted) / _divisor(weighted.sum(axis=2), scale)[..., None]
    pulls = np.einsum("gsl,gs->l", parts, advantages(groups, weights, scale))
    return pulls / pulls.sum() if pulls.any() else np.full(len(weights), np.nan)


def _filled_scores(groups: Sequence[Group], names: Sequence[str]) -> Floats:
    """A missing score takes its group's mean, so it gives no advantage."""
    scores = layer_scores(groups, names)
    return np.where(scores.mask, scores.mean(axis=1, keepdims=True).filled(0.0), scores.data)


def _weighted_scores(groups: Sequence[Group], weights: Mapping[str, float]) -> Floats:
    return _filled_scores(groups, list(weights)) * np.array(list(weights.values()))


def _centred(values: Floats) -> Floats:
    """Less each group's mean, and exactly 0 where a group's values are equal: no rounding noise."""
    equal = np.isclose(values, values[:, :1], rtol=1e-12, atol=1e-12).all(axis=1, keepdims=True)
    return np.where(equal, 0.0, values - values.mean(axis=1, keepdims=True))


def _divisor(totals: Floats, scale: str) -> Floats:
    if scale == "none":
        return np.ones((1, 1))
    return totals.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True) + EPSILON
