"""FS-GRPO's table, length factor and diversity bonus, against worked examples."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import load_config
from grpo_lab.core.messages import Reply
from grpo_lab.envs.fs_grpo.environment import FormatSelection
from grpo_lab.envs.fs_grpo.episode import ImageQuestion
from grpo_lab_ui.web.move_form import filled
from tests.support.tiny import held_out_of

ENV = FormatSelection(FormatSelection.Options(name="fs-grpo"))
DIRECT = "<answer>{}</answer>"
PERCEPTION = "<perception>Bars.</perception>\n" + DIRECT
FULL = "<perception>Bars.</perception> <reasoning>Add.</reasoning> " + DIRECT


def score(text, tokens=10, finished=True):
    return ImageQuestion("", "12", None, None).step(Reply(text, tokens, finished)).layers["answer"]


@pytest.mark.parametrize(("form", "right", "wrong"), [(DIRECT, 1.5, -0.5), (PERCEPTION, 1.3, -0.2), (FULL, 1.0, 0)])
def test_the_table_and_a_length_that_never_shrinks_a_penalty(form, right, wrong):
    assert [score(form.format(12), tokens) for tokens in (300, 600, 5000)] == pytest.approx(
        [right, right / 2, right * 0.3]
    )
    assert [score(form.format(answer), tokens) for answer in ("1", "123", "11, 12") for tokens in (10, 900)] == [
        wrong
    ] * 6
    assert score(form.format(" 12.0 ")) == score(form.format("(12).")) == right


@pytest.mark.parametrize(
    "text",
    [
        "12",
        DIRECT.format(" "),
        "So: " + DIRECT.format(12),
        DIRECT.format(12) + " because",
        DIRECT.format(12) * 2,
        "<reasoning>Add.</reasoning>" + DIRECT.format(12),
        "<perception></perception>" + DIRECT.format(12),
        "<perception>a</perception> thinking " + DIRECT.format(12),
    ],
)
def test_anything_else_is_minus_one(text):
    assert score(text) == -1 == score(DIRECT.format(12), finished=False)


@given(st.lists(st.sampled_from(["<answer>", "</answer>", "<perception>", "</perception>", "12", " ", "nan", "1e999"])))
def test_any_reply_scores_within_the_table(pieces):
    assert score("".join(pieces)) in (1.5, 1.3, -0.5, -0.2, -1)


@pytest.mark.parametrize(
    ("forms", "bonuses"),
    [
        ([DIRECT, DIRECT, DIRECT, FULL, "junk"], [0.25, 0.25, 0.25, 0.75, 0]),
        ([DIRECT, PERCEPTION, FULL], [2 / 3] * 3),
        ([FULL, "junk"], [0, 0]),
    ],
)
def test_the_diversity_bonus(forms, bonuses):
    assert ENV.score_group([[Reply(form.format(1))] for form in forms])["diversity"] == pytest.approx(bonuses)


def test_policies_rank_as_they_should_and_evaluation_leaves_the_bonus_out():
    scores = {
        name: trial.score
        for name, trial in held_out_of(load_config("fs-grpo", ["eval.episodes=60"])).baselines().items()
    }
    assert (scores.pop("oracle").mean, scores.pop("heuristic").layers) == (1.5, {"answer": 1.3, "diversity": None})
    assert max(each.mean for each in scores.values()) < 1 and len(scores) == 6


def test_demonstrations_are_right_in_all_three_formats_and_plays_form_writes_each():
    facts = [ENV.reset(seed).step(Reply(ENV.demonstration(ENV.reset(seed)))).facts for seed in range(30)]
    assert all(each["right"] for each in facts) and {each["format"] for each in facts} == {
        "direct",
        "perception",
        "full",
    }
    assert all(
        ENV.reset(0).step(Reply(filled(move, []))).facts["format"] == move.label for move in ENV.reset(0).moves()
    )


def test_score_counts_the_tokens_of_a_long_reply(cli, model, tmp_path):
    reply = f"<perception>{'q' * 900}</perception>{DIRECT.format(12)}"
    (tmp_path / "in.jsonl").write_text(json.dumps({"reward_model": {"ground_truth": "12"}, "completion": reply}))
    assert 0.39 <= json.loads(cli("score", "fs-grpo", tmp_path / "in.jsonl", "--set", f"model={model}"))["total"] < 0.44
