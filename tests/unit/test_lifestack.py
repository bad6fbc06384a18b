"""LifeStack's world, and the faults of its original that it must not have."""

from dataclasses import replace

import pytest

from grpo_lab.core.messages import Reply
from grpo_lab.envs.lifestack.actions import ACTIONS, LEVERS, Resources
from grpo_lab.envs.lifestack.crises import CRISES
from grpo_lab.envs.lifestack.episode import Struggle
from grpo_lab.envs.lifestack.metrics import DOMAINS, EDGES, METRICS, spread, wellbeing
from grpo_lab.envs.lifestack.replies import write
from grpo_lab.envs.lifestack.world import Event, opening

MIDDLING = dict.fromkeys(METRICS, 50.0)


def struggle(difficulty=2, **changes):
    plain = {"crisis": CRISES[0], "persona": dict.fromkeys(ACTIONS, 1.0), "event": None, "metrics": MIDDLING}
    return Struggle(replace(opening(0, difficulty), **plain | changes), detailed=False)


def do(episode, action, target, forecast=None, cost=None):
    return episode.step(Reply(write(action, target, forecast or {}, cost or ACTIONS[action].cost, "Why not."))).layers


def test_the_world_has_its_stated_size_and_its_tables_agree():
    assert (len(METRICS), sum(map(len, EDGES.values())), len(CRISES), len(ACTIONS)) == (23, 32, 12, 11)
    assert {*EDGES, *(name for targets in EDGES.values() for name in targets)} <= set(METRICS)
    for crisis in CRISES:
        assert 2 <= len(crisis.routes) <= 3 and crisis.shock.keys() <= set(METRICS)
        for route in crisis.routes:
            assert route.needs in LEVERS[route.needs.partition(".")[0]] and route.price.keys() <= set(METRICS)
            assert all(action in ACTIONS and domain in DOMAINS for action, domain in route.steps)


def test_a_large_change_spreads_damped_and_a_small_one_does_not():
    after = spread(MIDDLING, {"career.workload": 40})
    assert after["mind.stress"] == pytest.approx(50 + 40 * 0.7 * 0.6)
    assert after["body.sleep"] == pytest.approx(50 - 40 * 0.7 * 0.6 * 0.55 * 0.6)
    assert spread(MIDDLING, {"career.workload": 3}) == MIDDLING | {"career.workload": 53}


def test_rising_stress_is_no_progress():
    assert wellbeing(MIDDLING | {"mind.stress": 80}) < wellbeing(MIDDLING) < wellbeing(MIDDLING | {"mind.clarity": 80})


def test_stated_changes_are_a_forecast_and_change_nothing():
    forecasts = ({"career.workload": -14}, {"career.workload": 14}, {"mind.stress": -100}, {"luck": 1})
    episodes = [struggle() for _ in forecasts]
    scores = [
        do(each, "negotiate", "career", forecast)["forecast"]
        for each, forecast in zip(episodes, forecasts, strict=True)
    ]
    assert all(each.life == episodes[0].life for each in episodes)
    assert scores[0] > 0.6 > scores[2] > scores[1] == scores[3] == pytest.approx(0.25)  # a quarter is for the cost


def test_a_route_wins_only_after_its_milestones_and_with_its_precondition():
    episode = struggle()
    assert do(episode, "execute", "extension")["success"] == 0
    assert do(episode, "negotiate", "career")["milestone"] == 0  # out of order
    assert [do(episode, action, "career")["milestone"] for action in ("communicate", "negotiate")] == [0.5, 0.5]
    shaky = Struggle(replace(episode.life, metrics=MIDDLING | {"career.stability": 10}), detailed=False)
    assert do(shaky, "execute", "extension")["success"] == 0
    assert do(episode, "execute", "extension")["success"] == 1 and episode.done


def test_starting_every_route_earns_one_milestone():
    episode = struggle()
    firsts = [("communicate", "career"), ("communicate", "relationships"), ("rest", "body")]
    assert [do(episode, *move)["milestone"] for move in firsts] == [0.5, 0, 0]


def test_an_action_that_suits_the_person_badly_has_to_be_repeated():
    episode = struggle(3, persona=dict.fromkeys(ACTIONS, 0.6))
    assert [do(episode, "communicate", "career")["milestone"] for _ in range(2)] == [0, 0.5]


def test_an_event_closes_a_route_that_inspecting_foretells_and_replanning_pays_once():
    episode = struggle(event=Event(2, "extension"))
    assert "about to close" not in str(episode.observe())
    do(episode, "inspect", "career")
    assert "extension is about to close" in str(episode.observe())
    do(episode, "communicate", "career")
    assert do(episode, "execute", "extension")["valid_target"] == 0
    assert [do(episode, *move)["replanning"] for move in (("rest", "body"), ("prepare", "career"))] == [1, 0]


def test_the_prompt_the_picture_and_the_form_give_no_hidden_state_away():
    views = [
        (each.observe(), each.picture(reveal=False), each.moves())
        for each in (struggle(), struggle(persona=dict.fromkeys(ACTIONS, 0.6), event=Event(1, "share")))
    ]
    assert views[0] == views[1]


def test_what_the_budget_cannot_cover_is_not_done():
    episode = struggle(left=Resources(20, 100, 100))
    assert do(episode, "spend", "body")["forecast"] == 0 and episode.life.metrics == MIDDLING
