"""Searching rollouts, the weighted parts of their rewards, and the names of moves."""

import re

import pytest

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import append_record
from grpo_lab.envs.play import Control, Move, reply_meant
from grpo_lab.runs.curves import LAYER_COLOURS
from grpo_lab.runs.rollout_log import Filter, weights_at
from grpo_lab_ui.web.markup import OTHER_POLICY_COLOUR, POLICY_COLOURS, policy_colour
from grpo_lab_ui.web.reward_parts import RewardParts
from tests.support.tiny import tiny_config


def test_text_is_looked_for_in_the_reply_alone_or_the_prompt_alone():
    def rollout(*turns):
        return {"replies": list(turns), "layers": {}, "total": 0, "advantage": 0}

    groups = [
        {"prompt": "a cat", "rollouts": [rollout({"text": "dog"})]},
        {"prompt": "a dog", "rollouts": [rollout({"text": "CAT"})]},
        {"prompt": "a dog", "rollouts": [rollout({"text": "dog"}, {"text": "dog", "observation": "a cat"})]},
    ]
    for place, expected in {"both": [1, 2, 3], "reply": [2], "prompt": [1, 3]}.items():
        assert [group["group"] for group in Filter(text="cat", within=place).apply(groups)] == expected


def test_a_filter_that_nothing_could_pass_is_refused(model, store):
    run = store.create(tiny_config(model))
    for wanted in (Filter(low=1, high=0), Filter(low=float("nan")), Filter(within="replies")):
        with pytest.raises(InputError):
            wanted.check(run)


def test_a_steps_weights_follow_its_stage_and_its_schedule(model, store):
    stages = [{"steps": 2}, {"steps": 2, "rewards": {"format_valid": 3.0}}]
    run = store.create(tiny_config(model, stages=stages, train__reward_schedules={"env_reward": "linear"}))
    append_record(run.metrics_log(), {"step": 1, "stage": 1, "rewards/env_reward/mean": 0})
    logged = {"rewards/env_reward/mean": 0.5, "rewards/env_reward/weighted": 0.2}
    append_record(run.metrics_log(), {"step": 2, "stage": 2, **logged})
    assert weights_at(run, 1) == run.config.weights
    assert weights_at(run, 2) == run.config.weights | {"format_valid": 3.0, "env_reward": 0.4}


def test_parts_are_weighted_and_fill_their_bar_on_each_side_of_zero():
    scores = {"gain": 1.5, "loss": 2.0, "<idle>": 0.0, "absent": None}
    shown = RewardParts({"gain": 2.0, "loss": -0.5, "<idle>": 1.0, "absent": 1.0}, [scores]).view(scores)
    assert re.findall("<b>(.*?)</b>", shown) == ["+3.00", "-1.00"]
    assert re.findall(r"left:([\d.]+)%;width:([\d.]+)%", shown) == [("25.00", "75.00"), ("0.00", "25.00")]
    assert "0 for &lt;idle&gt;" in shown and "no score for absent" in shown


def test_a_policy_has_one_colour_under_all_its_names_and_no_layer_shares_it():
    for names in (("trained", "step 20", "Trained: GRPO step 2"), ("oracle", "Scripted: oracle"), ("base", "Base: x")):
        assert len({policy_colour(name) for name in names}) == 1
    assert policy_colour("oracle") != policy_colour("exploit/spam") != OTHER_POLICY_COLOUR
    assert not {*POLICY_COLOURS.values(), OTHER_POLICY_COLOUR} & set(LAYER_COLOURS)


def test_a_typed_name_means_its_move_only_if_that_is_certain():
    moves = [
        Move("bxc3", "pawn", other_names=["b2c3"]),
        Move("Bxc3", "bishop", other_names=["d2c3"]),
        Move("wait", "wait <days>", [Control("days", ["1"])]),
    ]
    typed = [" B2C3 ", "Bxc3", "BXC3", "wait", "other"]
    assert [reply_meant(text, moves) for text in typed] == ["pawn", "bishop", "BXC3", "wait", "other"]
