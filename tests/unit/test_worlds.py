"""What CERN and LifeStack both promise: sound rankings, exact replay, and no harm from any reply."""

import json
from random import Random
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_lab.config.loading import config_from_keys
from grpo_lab.core.messages import Reply, prompt_text
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.envs.scores import check_scores, weighted_total
from grpo_lab_ui.web.move_form import MOST_CONTROLS, filled
from tests.support.tiny import held_out_of

WORLDS = {name: ENVIRONMENTS[name](ENVIRONMENTS[name].Options(name=name)) for name in ("cern", "lifestack")}
LEVELS = [(name, level) for name, env in WORLDS.items() for level in env.difficulties]
odd_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-(10**400), 10**400) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["mind.stress", "hours", "x"]), inner),
)
each_world = pytest.mark.parametrize("env", WORLDS.values(), ids=list(WORLDS))


@pytest.mark.parametrize(("mode", "count"), [("episodes", 16), ("decisions", 50)])
@pytest.mark.parametrize(("name", "level"), LEVELS)
def test_policies_rank_as_they_should_and_no_exploit_pays(name, level, mode, count):
    keys = {"model": "unused", "env.name": name, "env.difficulty": level, "eval.mode": mode, "eval.episodes": count}
    means = {name: trial.score.mean for name, trial in held_out_of(config_from_keys(keys)).baselines().items()}
    oracle, heuristic = means.pop("oracle"), means.pop("heuristic")
    assert oracle >= heuristic > max(means.values()) and len(means) >= 5
    assert heuristic > max(means["constant"], means["random"]) + (3 if mode == "episodes" else 0.15)


@each_world
@settings(max_examples=150)
@given(st.integers(0, 40), st.data())
def test_no_reply_crashes_it_or_earns_an_unbounded_reward(env, index, data):
    episode = env.replay(env.problem("train", index))
    policy = env.scripted_policies()[data.draw(st.sampled_from(["heuristic", "random"]))]
    sound = json.loads(policy(episode, Random(data.draw(st.integers(0, 99)))))
    damaged = json.dumps(sound | {data.draw(st.sampled_from(list(sound))): data.draw(odd_values)})
    nonsense = st.text() | st.sampled_from(
        ["[" * 10**5, '{"a":' * 5000 + "1" + "}" * 5000, '{"action": 1e999}', "9" * 5000]
    )
    reply = Reply(data.draw(st.just(damaged) | nonsense))
    layers = episode.step(reply).layers
    check_scores(env.layers, layers, reply)
    assert layers.keys() == env.layers.keys() and all(abs(score) <= 5 for score in layers.values())
    assert ElementTree.fromstring(episode.picture(reveal=True)).tag == "svg" and prompt_text(episode.observe())


@each_world
@given(st.integers(0, 10**6))
@settings(max_examples=20)
def test_replay_is_exact_whatever_was_played_before(env, seed):
    episode, rng, turns = env.reset(seed), Random(seed), []
    while not episode.done:
        prompt = episode.observe()
        reply = Reply(env.scripted_policies()[rng.choice(["heuristic"] * 4 + ["random"])](episode, rng))
        turns.append((prompt, reply, episode.step(reply)))
    for depth, (prompt, reply, outcome) in reversed(list(enumerate(turns))):
        for _ in range(2):  # the second from the cache, which the first must not have changed
            again = env.replay(Problem(seed, tuple(reply for _, reply, _ in turns[:depth])))
            assert (again.observe(), again.step(reply)) == (prompt, outcome)


@each_world
def test_training_states_are_of_any_depth_and_their_prompts_open_with_fixed_text(env):
    prompts, depths = [], set()
    for index in range(300):
        problem = env.problem("train", index)
        episode = env.replay(problem)
        prompts.append(prompt_text(episode.observe()))
        assert episode.picture(reveal=False) != episode.picture(reveal=True)
        depths.add(len(problem.history))
    assert len({text[:300] for text in prompts}) == 1
    assert depths >= set(range(env.usual_turns - 3))


@each_world
def test_every_move_of_plays_form_is_a_well_formed_reply(env):
    for index in range(20):
        problem = env.problem("validation", index)
        for move in env.replay(problem).moves():
            outcome = env.replay(problem).step(Reply(filled(move, [])))
            assert outcome.action and outcome.layers["format"] == 1 and len(move.controls) <= MOST_CONTROLS


@each_world
def test_nonsense_is_no_refuge(env):
    weights = {name: layer.weight for name, layer in env.layers.items()}
    for index in range(40):
        problem = env.problem("train", index)
        good, bad = (
            weighted_total(env.replay(problem).step(Reply(text)).layers, weights)
            for text in (env.scripted_policies()["oracle"](env.replay(problem), Random(0)), "no idea")
        )
        assert good > bad
