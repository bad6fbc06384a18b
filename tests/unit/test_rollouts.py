"""The collector, advantages and each layer's part in them."""

from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import load_config
from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.registry import make_environment
from grpo_lab.evaluation.statistics import paired_interval
from grpo_lab.rollouts.collector import Group, Rollout, collect, fixed_actor, scripted_actor
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training.advantages import advantage_shares, advantages, layer_spreads
from tests.support.tiny import Spaces, held_out_of, task_of, tiny_config, train_here

CONFIG = load_config("quickstart", ["eval.split=validation"])
ENV = make_environment(CONFIG.env)
scores = st.floats(-100, 100)


def group_of(**layers):
    rows = [dict(zip(layers, values, strict=True)) for values in zip(*layers.values(), strict=True)]
    return Group(Problem(0), [Rollout(group_layers=row) for row in rows])


@given(scores, scores, st.sampled_from(["group", "batch", "none"]))
def test_equal_rewards_give_exactly_no_advantage(first, second, scale):
    assert not advantages([group_of(a=[first] * 7), group_of(a=[second] * 7)], {"a": 0.3}, scale).any()


@given(st.lists(scores, min_size=2, max_size=8))
def test_advantages_are_centred_and_keep_the_order(values):
    (gains,) = advantages([group_of(a=values)], {"a": 2.0}, "group")
    assert abs(gains.sum()) < 1e-6
    assert (np.diff(gains[np.argsort(values)]) >= 0).all()


def test_a_layer_that_differs_only_between_groups_has_no_spread_and_no_share():
    groups = [group_of(a=[1, 1, 1, 1], b=[0, 1, 0, 1]), group_of(a=[0, 0, 0, 0], b=[1, 0, 0, 1])]
    assert layer_spreads(groups, ["a", "b"]).tolist() == [0, pytest.approx(3**-0.5)]
    assert advantage_shares(groups, {"a": 5.0, "b": 0.1}, "group").tolist() == [0, 1]
    assert np.isnan(advantage_shares(groups, {"a": 1.0}, "group")).all()


def test_a_layer_that_pulls_against_the_total_has_a_negative_share():
    shares = advantage_shares([group_of(a=[0, 1, 0, 1], b=[1, 0, 1, 0])], {"a": 3.0, "b": 1.0}, "group")
    assert shares == pytest.approx([1.5, -0.5])


@given(st.integers(0, 1000), st.sampled_from(["group", "batch", "none"]))
def test_shares_sum_to_one(seed, scale):
    rng = Random(seed)
    groups = [
        group_of(**{name: [rng.choice([None, 0, 1, rng.gauss(0, 9)]) for _ in range(5)] for name in "abc"})
        for _ in range(4)
    ]
    assert advantage_shares(groups, {"a": 1.0, "b": -0.3, "c": 0.0}, scale).sum() == pytest.approx(1)


def test_a_missing_score_gives_no_advantage():
    group = group_of(a=[1, None, 1, 1], b=[0.5] * 4, c=[None] * 4)
    assert not advantages([group], {"a": 1.0, "b": 1.0, "c": 1.0}, "group").any()


def test_an_episode_is_the_same_stepped_or_played_out():
    actor = scripted_actor(ENV.scripted_policies()["random"])
    (whole,) = collect(task_of(CONFIG), [Problem(5)], actor, seed=1, horizon=None)[0].rollouts
    replies = tuple(turn.response.reply for turn in whole.turns)
    assert len(replies) == 28 and len(set(replies)) > 20 and whole.layers["format_valid"] == 28
    (stepped,) = collect(task_of(CONFIG), [Problem(5, replies[:9])], actor, seed=1)[0].rollouts
    assert stepped.turns == whole.turns[9:10]


def test_every_sample_of_every_group_has_its_own_seed():
    seeds = []

    def actor(requests):
        seeds.extend(request.seed for request in requests)
        return fixed_actor(Reply(""))(requests)

    collect(task_of(CONFIG), [Problem(5), Problem(5)], actor, seed=0, samples=4, horizon=2)
    assert len(set(seeds)) == 16


def test_a_group_level_layer_steers_training(model, store, spaces_env, monkeypatch):
    monkeypatch.setattr(Spaces, "layers", Spaces(None).layers | {"place": Spaces(None).layers["spaces"]})
    monkeypatch.setattr(Spaces, "score_group", lambda _, replies: {"place": list(range(len(replies)))})
    config = tiny_config(model, env__name="spaces", rewards__spaces=0, rewards__letters=0, train__scale_rewards="none")
    rollouts = step_rollouts(train_here(store, config))["groups"][0]["rollouts"]
    assert [rollout["advantage"] for rollout in rollouts] == [-1.5, -0.5, 0.5, 1.5]


def test_swapping_prompts_costs_only_a_policy_that_reads_them():
    held_out = held_out_of(CONFIG)
    reading, blind = (
        paired_interval(*held_out.totals_with_own_and_swapped_prompts(actor))
        for actor in (scripted_actor(ENV.scripted_policies()["heuristic"]), fixed_actor(Reply("555 sleep")))
    )
    assert reading.low > 0 == blind.mean


def test_no_fixed_reply_beats_the_constant_policy():
    held_out, rng = (
        held_out_of(load_config("quickstart", ["eval.episodes=30", "env.profile_mode=personas"])),
        Random(0),
    )
    best = held_out.scripted_trial("constant").score
    action = best.reply.split()[1]
    rivals = [f"{rng.randrange(1000):03} {action}" for _ in range(200)]
    assert all(held_out.trial(fixed_actor(Reply(text))).score.mean <= best.mean + 1e-9 for text in rivals)
