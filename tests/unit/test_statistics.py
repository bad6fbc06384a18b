"""The intervals keep their promise, in seeded simulation."""

from itertools import combinations
from random import Random
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import ttest_ind, ttest_rel

from grpo_lab.config.loading import load_config
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.statistics import paired_interval, pass_at, tally, unpaired_interval
from tests.support.tiny import task_of

RUNS = 4000
DIFFICULTIES = np.random.default_rng(0).normal(0, 1.5, 1_000_000)


def right_or_wrong(level, samples=1):
    """Problems differ in difficulty, so a problem's samples go together."""

    def world(rng, count, gain):
        hardness = rng.choice(DIFFICULTIES, count)
        return [rng.binomial(samples, expit(level + skill - hardness)) / samples for skill in (gain, 0)]

    return world, lambda gain: (expit(level + gain - DIFFICULTIES) - expit(level - DIFFICULTIES)).mean()


def noisy(draw):
    def world(rng, count, gain):
        shared = rng.normal(0, 3, count)
        return [shared + draw(rng, count) + skill for skill in (gain, 0)]

    return world, lambda gain: gain


WORLDS = {
    "normal": noisy(lambda rng, count: rng.normal(0, 1, count)),
    "skewed": noisy(lambda rng, count: rng.exponential(1, count)),
    "half right": right_or_wrong(0),
    "seldom right": right_or_wrong(-3),
    "four samples": right_or_wrong(-1, samples=4),
}


@pytest.mark.parametrize("count", [50, 200])
@pytest.mark.parametrize("name", WORLDS)
def test_intervals_cover_the_truth_and_seldom_call_a_model_better_than_itself(name, count):
    (world, truth_of), rng = WORLDS[name], np.random.default_rng(count)
    truth = truth_of(0.5)
    gains, twins = ([paired_interval(*world(rng, count, gain)) for _ in range(RUNS)] for gain in (0.5, 0))
    assert 0.93 <= fmean(each.low <= truth <= each.high for each in gains) <= 0.97
    assert 0.012 <= fmean(each.low > 0 for each in twins) <= 0.035


def test_a_real_policy_on_independent_sampling_seeds_is_seldom_better_than_itself():
    config = load_config("quickstart", ["eval.episodes=25"])
    held_out, totals = HeldOut(task_of(config), config.eval), []
    for seed in range(300):
        held_out.settings = held_out.settings.model_copy(update={"seed": seed})
        totals.append(held_out.scripted_trial("random").totals)
    pairs = [(first, totals[(place + gap) % 300]) for place, first in enumerate(totals) for gap in range(1, 11)]
    assert 0.012 <= fmean(paired_interval(*pair).low > 0 for pair in pairs) <= 0.04


@pytest.mark.parametrize(("wins", "count", "better"), [(4, 100, False), (6, 100, True), (3, 3, False), (8, 8, True)])
def test_a_handful_of_wins_is_not_better(wins, count, better):
    first, second = [1] * wins + [0] * (count - wins), [0] * count
    assert (paired_interval(first, second).low > 0) == better
    assert str(tally(first, second)) == f"{wins} / {count - wins} / 0"


@given(st.integers(0, 1000), st.integers(2, 50))
def test_without_ties_the_intervals_are_scipys(seed, count):
    rng = Random(seed)
    first, second = ([rng.gauss(0, 1) for _ in range(count)] for _ in range(2))
    for ours, test in (
        (paired_interval(first, second), ttest_rel(first, second)),
        (unpaired_interval(first, second), ttest_ind(first, second, equal_var=False)),
    ):
        assert (ours.low, ours.high) == pytest.approx(test.confidence_interval(0.95))


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_success(samples, data):
    k = data.draw(st.integers(1, len(samples)))
    assert pass_at(k, len(samples), sum(samples)) == pytest.approx(fmean(map(any, combinations(samples, k))))
