"""The analysis: a background fit, significances, a mass fit and a test of spin. It sees counts, never the truth."""

import math
from typing import NamedTuple

import numpy as np

from grpo_lab.envs.cern.world import ANGULAR_SHAPES, BACKGROUND_ANGLES, BINS, CENTRES, WINDOW, Floats, peak

FIT_REACH = 3.0  # bins on each side of the guess
FIT_POINTS = 61
NEWTON_STEPS = 6
WINDOWS = BINS - WINDOW + 1


class PeakFit(NamedTuple):
    place: float  # in bins
    error: float
    events: float


def fit_background(control: Floats) -> Floats:
    """The falling power law with the greatest Poisson likelihood."""
    design = np.stack([np.ones(BINS), CENTRES - BINS / 2], axis=1)
    counts = control + 1e-3  # keeps an empty sample's fit finite
    line = np.linalg.lstsq(design, np.log(counts + 0.5), rcond=None)[0]
    for _ in range(NEWTON_STEPS):
        means = np.exp(design @ line)
        line += np.linalg.solve(design.T @ (means[:, None] * design), design.T @ (counts - means))
    return np.exp(design @ line)


def significances(counts: Floats, background: Floats) -> Floats:
    """Z = √(2[(s+b)·ln(1+s/b) − s]) in each window of bins, negative for a deficit."""
    from scipy.special import xlogy  # slow to import, and the registry imports every environment

    n, b = (np.convolve(each, np.ones(WINDOW), mode="valid") for each in (counts, background))
    return np.sign(n - b) * np.sqrt(2 * np.maximum(0, xlogy(n, n / b) - (n - b)))


def window_at(place: float) -> int:
    return int(np.clip(math.floor(place) - WINDOW // 2, 0, WINDOWS - 1))


def look_elsewhere(local: float) -> float:
    """The significance once any window could have been the highest. Šidák's, which errs low as windows overlap."""
    from scipy.special import log_ndtr, ndtri_exp

    return max(0.0, min(local, float(ndtri_exp(WINDOWS * log_ndtr(local))))) if local < 30 else local


def fit_peak(counts: Floats, background: Floats, guess: float) -> PeakFit:
    """A binned Poisson likelihood, profiled over the peak's size, with the error where it has fallen by a half."""
    places = np.clip(guess, 1, BINS - 1) + np.linspace(-FIT_REACH, FIT_REACH, FIT_POINTS)
    shapes = peak(places[:, None])  # [places, bins]
    events = np.zeros(FIT_POINTS)
    for _ in range(NEWTON_STEPS):  # Fisher scoring
        means = background + events[:, None] * shapes
        slope, information = (shapes * (counts / means - 1)).sum(axis=1), (shapes**2 / means).sum(axis=1)
        events = np.maximum(0, events + slope / information)
    means = background + events[:, None] * shapes
    likelihood = (counts * np.log(means) - means).sum(axis=1)
    best = int(likelihood.argmax())
    if best in (0, FIT_POINTS - 1):
        return PeakFit(float(places[best] if events[best] else places[FIT_POINTS // 2]), FIT_REACH, float(events[best]))
    spacing = places[1] - places[0]
    bend, slope, _ = np.polyfit([-spacing, 0, spacing], likelihood[best - 1 : best + 2], 2)
    error = min(FIT_REACH, (-2 * bend) ** -0.5)
    return PeakFit(float(places[best] - slope / (2 * bend)), float(error), float(events[best]))


def spin_chances(by_angle: Floats, background: float) -> Floats:
    """Of spins 0, 1 and 2, taken as equally likely beforehand."""
    signal = max(0.0, by_angle.sum() - background)
    means = signal * ANGULAR_SHAPES + background * BACKGROUND_ANGLES
    likelihood = (by_angle * np.log(means)).sum(axis=1)
    chances = np.exp(likelihood - likelihood.max())
    return chances / chances.sum()
