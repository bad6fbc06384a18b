import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import load_config
from grpo_lab.core.messages import Reply, prompt_text
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.registry import make_environment
from grpo_lab.envs.rhythm import world
from grpo_lab.envs.rhythm.policies import random as random_reply
from grpo_lab.envs.rhythm.prompt import LEVEL_EDGES, TASK, read
from grpo_lab.envs.rhythm.replies import parse
from grpo_lab.envs.scores import weighted_total
from grpo_lab.evaluation.statistics import paired_interval
from tests.support.tiny import held_out_of


def rhythm(*overrides):
    return make_environment(load_config("quickstart", overrides).env)


ENV = rhythm()
WEIGHTS = load_config("quickstart").rewards


@pytest.mark.parametrize(
    ("text", "belief", "action"),
    [
        ("375 sleep", (3, 7, 5), "sleep"),
        (" 3 7 5 FOCUSED_WORK\n", (3, 7, 5), "work"),
        ("3, 7, 5, Screen time.", (3, 7, 5), "screen"),
        ("375 dance", (3, 7, 5), None),
        ("sleep", None, "sleep"),
        ("375 sleep work", None, None),
        ("3755 sleep", None, None),
        ("٣٧٥ sleep", None, None),
        ("", None, None),
    ],
)
def test_parsing(text, belief, action):
    assert parse(Reply(text)) == (belief, action)


def test_a_reply_that_was_cut_off_is_not_well_formed():
    assert parse(Reply("375 sleep", 8, finished=False)).belief is None


@given(st.text() | st.from_regex(r"[0-9 ,]{0,6}(sleep|work| |x){0,3}", fullmatch=True), st.integers(0, 50))
def test_any_reply_gets_bounded_scores_and_nonsense_never_beats_a_valid_one(text, index):
    problem = ENV.problem("train", index)
    layers = ENV.replay(problem).step(Reply(text)).layers
    assert layers.keys() == ENV.layers.keys()
    assert all(math.isfinite(score) and abs(score) < 4 for score in layers.values())
    nonsense = ENV.replay(problem).step(Reply("?")).layers
    assert weighted_total(nonsense, WEIGHTS) <= weighted_total(layers, WEIGHTS)


@given(st.integers(0, 10**9))
def test_replay_is_exact_and_middle_digits_earn_nothing(seed):
    live, history, rng = ENV.reset(seed), [], Random(seed)
    for _ in range(rng.randrange(world.WEEK)):
        history.append(Reply(random_reply(live, rng)))
        live.step(history[-1])
    problem = Problem(seed, tuple(history))
    ENV.replay(problem).step(Reply("111 work"))  # must leave no trace on the next replay
    replayed = ENV.replay(problem)
    assert replayed.observe() == live.observe()
    outcome = replayed.step(Reply("555 sleep"))
    assert outcome == live.step(Reply("555 sleep")) and outcome.layers["belief_accuracy"] == 0


@pytest.mark.parametrize("detailed", ["true", "false"])
def test_the_prompt_opens_with_fixed_text_and_says_what_the_state_is(detailed):
    env = rhythm(f"env.detailed={detailed}")
    for index in range(100):
        week = env.replay(env.problem("train", index))
        text = prompt_text(week.observe())
        reading = read(text)
        assert text.startswith(TASK) and reading.hint is None
        assert reading.levels == [sum(meter >= edge for edge in LEVEL_EDGES) for meter in week.state.meters]
        assert [action for _, action, _ in reading.recent] == [moment.action for moment in week.state.past[-3:]]


def test_hints_appear_in_their_share_of_prompts():
    env = rhythm("env.hint_fraction=0.3")
    hinted = sum(read(prompt_text(env.reset(seed).observe())).hint is not None for seed in range(1000))
    assert 250 < hinted < 350


def test_the_profile_is_hidden_from_the_prompt_and_the_picture_until_revealed():
    week, twin = ENV.reset(1), ENV.reset(1)
    twin.state = world.State(1, world.Profile(0.1, 0.2, 0.3), week.state.meters)
    assert (week.observe(), week.picture(False)) == (twin.observe(), twin.picture(False))
    assert week.picture(True) != twin.picture(True)


def test_training_states_are_distinct_and_apart_from_held_out_ones():
    env = rhythm("env.train_episodes=30", "env.profile_mode=unseen")
    train = {env.problem("train", index) for index in range(env.train_size)}
    assert len(train) == 300
    seeds = [{env.problem(split, index).seed for index in range(100)} for split in ("validation", "test")]
    assert len(set.union({problem.seed for problem in train}, *seeds)) == 230
    assert not any(world.in_unseen_region(env.reset(problem.seed).state.profile) for problem in train)
    assert all(world.in_unseen_region(env.reset(seed).state.profile) for seed in seeds[1])


def test_repeats_pay_less():
    fresh, stale = (world.changes_from("work", 0, earlier, 1.0) for earlier in ([], ["work", "work"]))
    assert stale[2] == pytest.approx(fresh[2] * 0.49) and stale[0] == fresh[0]


@pytest.mark.parametrize("people", ["continuous", "personas", "unseen"])
@pytest.mark.parametrize(("mode", "count"), [("decisions", 400), ("episodes", 20)])
def test_policies_rank_as_they_should_and_no_exploit_pays(people, mode, count):
    settings = [
        f"env.profile_mode={people}",
        f"eval.mode={mode}",
        f"eval.episodes={count}",
        "eval.split=validation",
    ]
    trials = held_out_of(load_config("quickstart", settings)).baselines()
    oracle, heuristic = trials.pop("oracle"), trials.pop("heuristic")
    assert paired_interval(oracle.totals, heuristic.totals).low > 0
    assert len(trials) == 6
    for name, trial in trials.items():
        assert paired_interval(heuristic.totals, trial.totals).low > 0, name
