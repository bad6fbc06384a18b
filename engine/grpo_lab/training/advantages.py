"""How much better each rollout did than its group, and which layers made the difference."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from grpo_lab.rollouts.collector import Group

EPSILON = 1e-4  # TRL's guard against dividing by no deviation
Floats = NDArray[np.float64]


# Estimators. `totals` are the rewards [groups, samples], and `part` is the same, or what one layer adds to them.


def scaled_by_group(part: Floats, totals: Floats) -> Floats:
    """GRPO's own."""
    return _centred(part) / (totals.std(axis=1, ddof=1, keepdims=True) + EPSILON)


def scaled_by_batch(part: Floats, totals: Floats) -> Floats:
    """A group whose rewards barely differ is not blown up."""
    return _centred(part) / (totals.std(ddof=1) + EPSILON)


def unscaled(part: Floats, totals: Floats) -> Floats:
    """As in Dr. GRPO."""
    return _centred(part)


ESTIMATORS = {"group": scaled_by_group, "batch": scaled_by_batch, "none": unscaled}  # by `train.scale_rewards`


def layer_scores(groups: Sequence[Group], names: Sequence[str]) -> np.ma.MaskedArray:
    """[groups, samples, layers], masked where a layer does not apply."""
    scores = []
    for group in groups:
        scores.append([list(map(rollout.layers.get, names)) for rollout in group.rollouts])
    return np.ma.masked_invalid(np.array(scores, dtype=float))


def layer_spreads(groups: Sequence[Group], names: Sequence[str]) -> Floats:
    """[layers]: the mean deviation within a group. Differences between groups teach nothing."""
    return _centred(_filled_scores(groups, names)).std(axis=1, ddof=1).mean(axis=0)


def advantages(groups: Sequence[Group], weights: Mapping[str, float], scale: str) -> Floats:
    """[groups, samples]: each rollout's weighted reward, against the others of its group."""
    totals = _weighted_scores(groups, weights).sum(axis=2)
    return ESTIMATORS[scale](totals, totals)


def advantage_shares(groups: Sequence[Group], weights: Mapping[str, float], scale: str) -> Floats:
    """[layers]: each one's part of the advantages, projected on the whole. NaN if there is no advantage.

    The parts add up to the advantages, so the shares add up to 1. One that pulls against the rest is negative.
    """
    weighted = _weighted_scores(groups, weights)
    estimate, totals = ESTIMATORS[scale], weighted.sum(axis=2)
    parts = [estimate(weighted[:, :, layer], totals) for layer in range(len(weights))]
    projections = np.einsum("lgs,gs->l", parts, estimate(totals, totals))
    return projections / projections.sum() if projections.any() else np.full(len(weights), np.nan)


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
