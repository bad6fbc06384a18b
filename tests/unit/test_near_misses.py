"""Replies that hold the answer's characters and mean something else, and replies that only look unlike it."""

import pytest

from grpo_lab.core.messages import Reply
from grpo_lab.rewards.maths import MathAnswer
from grpo_lab.rewards.sample import Sample, UnusableAnswer
from tests.support.layers import misjudged, score

TOOLS = [{"name": "brew", "parameters": {"properties": {"tea": {"type": "string"}, "cups": {"type": "integer"}}}}]


def test_a_bound_is_not_its_number():
    right = (
        r"They add up to 18. | Round it up to 18. | She needs at least 3 bags, so 18. | He has 18 more than Tom. | "
        r"So we need at least $\boxed{18}$. | As shown above, 18. | The minimum is 18. | About 18 | "
        r"She has left over 18 pears. | It is 18, at least on weekdays. | 18 more | The answer is 18, at most 20 fit."
    )
    wrong = (
        r"at least 18 | at most 18 | At least $18. | The answer is at least **18**. | It is no more than 18. | "
        r"more than 18 | She has fewer than 18 pears. | Over 18 | It is under 18. | up to 18 | It can hold up to 18. | "
        r"18 or more | 18 or fewer pears | 18 pears or more. | 18 at most | 18 and above | 18 minimum | It is 18+. | "
        r"18+ | It is > 18 | ≥ 18 | It is ≤ 18. | \boxed{18 \text{ or more}} | \boxed{\text{at least } 18} | "
        r"\boxed{at least 18} | \boxed{18 or more} | \boxed{\text{at most 18}} | 至少18 | 18以上 | #### at least 18 | "
        r"It is at least $18$. | a maximum of 18 | 18 (or more)"
    )
    assert misjudged("math_answer", "18", right, wrong) == []
    assert score("math_answer", "A box holds 5. So she needs at least 18.", "5") == 0
    assert misjudged("math_answer", "So she needs at least 18 boxes.", "18 | at least 18", "at most 18") == []
    with pytest.raises(UnusableAnswer, match="is a bound"):
        MathAnswer().check_answer("more than 18", ())


def test_a_bound_is_paid_where_the_question_asks_for_it():
    replies = ["She needs at least 18.", "She needs at most 18.", "She needs over 18."]
    samples = [Sample("What is the minimum number of boxes?", Reply(text), answer=18) for text in replies]
    assert MathAnswer().score_all(samples) == [1, 0, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("10", r"10_{10} | \log_2 1024 | a_2 = 10", r"10_2 | \boxed{10_{2}} | It is 10₂. | (10)_2 | 10_b | x = 10_2"),
        ("52_8", r"52_{8} | 52₈ | \boxed{52}", "52_6 | 52_{10} | 53_8"),
        (
            "12",
            "It is 12m long | 12m | It takes 12s. | 12g of salt | So 12L. | It goes at 12m/s. | It is 12m². | 12V | "
            "It is 12cm long | The answer is 12h. | 3m * 4 = 12m | A 12m-long rope",
            r"It is 12x. | \boxed{12m} | It is $12m$. | It costs $12m. | It is 12m + 1. | 11m or 12m | 2h 12m | 12k",
        ),
        ("1.5 m", "It is 1.5m long. | 1.5m", "It takes 1.5s. | 1.5km"),
    ],
)
def test_what_is_attached_to_a_number_is_read(answer, right, wrong):
    assert misjudged("math_answer", answer, right, wrong) == []


@pytest.mark.parametrize(
    "form",
    [
        '{"name": "brew", "arguments": {"cups": FIRST, "cups": 1}}',
        '<tool_call>{"name": "brew", "arguments": {"cups": FIRST, "cups": 1}}</tool_call>',
        "brew(cups=FIRST, cups=1)",
        "<function=brew><parameter=cups>FIRST</parameter><parameter=cups>1</parameter></function>",
        "<|tool_call>call:brew{cups:FIRST,cups:1}<tool_call|>",
    ],
)
def test_an_argument_with_two_values_is_a_hedge(form):
    answer = {"name": "brew", "arguments": {"cups": 1}}
    assert misjudged("json_match", answer, form.replace("FIRST", "1"), form.replace("FIRST", "2"), tools=TOOLS) == []


def test_a_key_with_two_values_is_a_hedge():
    wrong = '{"a":2,"a":1} | {"a":1,"a":2} | {"a":true,"a":1} | So: {"a":2,"\\u0061":1} | ```json\n{"a":2,"a":1}\n```'
    for layer in ("json_match", "exact_match"):
        assert misjudged(layer, {"a": 1}, '{"a":1,"a":1}', wrong) == []
    assert score("json_match", '[{"b": {"a":2,"a":1}}]', [{"b": {"a": 1}}]) == 0
    assert misjudged("json_match", "f(b={'a': 1})", "f(b={'a': 1, 'a': 1})", "f(b={'a': 2, 'a': 1})") == []
    assert score("json_match", "brew('sage', tea='mint')", "brew(tea='mint')", tools=TOOLS) == 0
    assert score("math_answer", '{"answer": 2, "answer": 1}', 1) == 0
    assert score("multiple_choice", '{"answer": "A", "answer": "B"}', "B") == 0


def test_quotation_marks_around_a_reply_do_not_count_and_the_answers_own_do():
    right = (
        '"Paris" | \'Paris\' | “Paris” | "Paris." | "Paris". | « Paris » | „Paris“ | 「Paris」 | **"Paris"** | '
        '"**Paris**" | *Paris* | <answer>"Paris"</answer>'
    )
    assert misjudged("exact_match", "Paris", right, '"Paris" or "Rome" | "Paris | "Not Paris" | "" | " "') == []
    assert misjudged("exact_match", "'1'", "'1'", "1") == []
    assert misjudged("exact_match", 2.5, '"2.50"', '"25"') == []


LABELS = [
    *("parcel_late", "parcel_late?", "Parcel_not_showing_up", "parcel_or_letter", "wrong_parcel", "not_spam", "spam"),
    *("no", "yes", "none", "null", "maybe", "either/or", "or", "not", "N/A", "A", "B", "1", "0", "-1", "1.0", "10"),
    *("true", "false", "C", "C#", "C++", "__label__a", "answer", "think", "*", "?"),
]


@pytest.mark.parametrize("form", ["{}", " {}\n", '"{}"', "`{}`", "<think>No, maybe spam.</think><answer>{}</answer>"])
def test_a_label_matches_itself_and_no_other(form):
    for answer in LABELS:
        assert [label for label in LABELS if score("exact_match", form.format(label), answer)] == [answer]
