"""A wrong or hedged reply is never paid, and a right one in an ordinary form is."""

import json
from contextlib import closing
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_lab.config.loading import load_config
from grpo_lab.core.errors import ConfigError
from grpo_lab.rewards import scorer
from grpo_lab.rewards.registry import BUILT_IN
from tests.support.layers import misjudged, score

MATHS = [
    (
        "24",
        r"24 | 24.0 | **24** | It is 24, not 23. | So she has 24 pears. | x = 24 | 4 * 6 = 24 | 24 = 4 * 6 | $24 | "
        r"The answer is 24 because 4 rows hold 6. | 结果是24个。 | 答えは２４です | So it costs $24.00. | "
        r"He pays $4 for each of 6, so $24 in all. | \(\boxed{24}\) | \boxed{24 \text{ pears}} | "
        r"So 24 (4 rows of 6). | She has **24** after 2 days. | It is 24°C. | 24 (pears) | "
        r"\boxed{23}. Wait, I dropped one: \boxed{24} | After day 3, 24 remain. | 24^\circ | 24° | \frac{48}{2} | "
        '{"answer": 24} | Answer:\n24 | 1. Add 20 and 4.\n2. That gives 24. | 24\n\nExplanation: 4 rows of 6. | '
        "\\[\n4 \\times 6 = 24\n\\] | The area is 24 m^2. | The area is 24 cm². | 20 + 4 = 24\n24 | Twice 12 is 24!",
        r"23 or 24 | 24 or 23 | It is 23 or maybe 24. | 23 pears or 24 pears | between 23 and 24 | 22, 23, 24 | "
        r"22 23 24 | 23-24 | 23 to 24 | Not 24. | It isn't 24 | 24 is wrong. | \boxed{23} or \boxed{24} | -24 | "
        r"\boxed{24} or 25 | \boxed{23 \text{ or } 24} | The answer is 24 or 25. | It could be 23. Or 24. | 4 * 6 | "
        r"The answer is 23. The answer is 24. | 24 million | 24x | It is 24x. | 24\pi | \sqrt{24} | So 1/24. | "
        "23 pears, 24 pears | - 23\n- 24 | 24 and a half | 2 hours 24 minutes | \\boxed{24 | "
        r"It is 2^24. | At 3:24. | 0.24 | 1,024 | 23或24 | 24 1/2 | <answer>23</answer><answer>24</answer> | x > 24 | "
        "22\n23\n24 | #### 23\n#### 24 | <think>24</think>I give up | <reasoning>24</reasoning> | 24 (or 25) | 20 4",
    ),
    ("-7", r"So it is −7. | A change of -$7. | -\$7 | $-7$ | It is negative 7. | 3 - 10 = -7", "7 | So it is 7."),
    ("2, 9", r"9, 2 | x = 2 or x = 9 | \boxed{2} and \boxed{9} | The roots are 2 and 9. | \{2, 9\}", "9 | 3, 9 | 11"),
    ("4 - i", r"\boxed{4-i} | So z is $4 - i$. | The answer is 4 - i.", "4 | 4 + i"),
    ("7 million", "7,000,000 | 7 million | 7e6 | 700万 | It is 7 000 000.", "7 | 7 billion"),
    ("2.5e-9", r"0.0000000025 | 2.5 \times 10^{-9} | So 2.5 × 10⁻⁹ m. | 2.5 x 10^-9", "2.5 | 0 | 3e-9"),
    ("90{,}000", r"90000 | 90,000 | \boxed{90,\!000}", "90 | 0"),
    ("9/4", r"2 1/4 | 2.25 | 2¼ | 2\frac{1}{4} | It is 2 1/4 cups. | \dfrac94 | 2,25", "2 | 1/4 | 4"),
    (r"\frac{1}{3}", r"0.333333 | 1/3 \approx 0.33", "0.3 | 0.33"),
    (r"\frac{1}{3^{60}}", r"3^{-60}", r"\frac{1}{3^{61}} | 0"),
    (r"\$31", r"31 | \boxed{\$31} | 31 dollars", "3"),
    ("z+8", r"\boxed{8+z} | It is z + 8.", "8 | z"),
    ("3m", r"\boxed{3m} | m \cdot 3", "3"),
    ("8 km", "8 | 8km | It is 8 kilometres.", "8 m | It is 8 miles."),
    ("40%", r"40 | 0.4 | 40\% | 40 percent", "4 | 0.4%"),
    ("[1, 4]", r"\boxed{[1,4]} | It is \left[ 1, 4 \right].", "1 | 4 | (1, 4]"),
    ("(2,300)", "(2, 300)", "2300 | (300, 2)"),
    (r"3\sqrt{2}", r"3√2 | It is 3*sqrt(2). | \sqrt{18} | So we get 3\sqrt{2}.", "3 | 2"),
    (r"\text{north}", r"\boxed{\text{North}} | north | \boxed{north}", r"\boxed{\text{south}} | thorn"),
    ("$2$ or $\\frac{1}{2}$", "0.5, 2", "2"),
    ("(x+1)^2", "x^2 + 2x + 1", "x^2 + 1"),
    ("0", r"\sin \pi | \boxed{\sqrt{4} - 2}", "10^{-30}"),
    ("y = 2x + 1", r"\boxed{y=1+2x}", "1 | y = 2x"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}", "2"),
    (r"Halve 10 to get $\boxed{5}$, as in step 2.", "5", "2 | 10"),
    ("033", "33", "3"),
    (["1/2", "7"], "0.5 | 7", "1/2, 7 | 2"),
    (0, "0 | It is 0.", "1 | none"),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), MATHS, ids=lambda value: str(value)[:12])
def test_math_answer(answer, right, wrong):
    assert misjudged("math_answer", answer, right, wrong) == []


@settings(derandomize=True, deadline=None)
@given(
    st.fractions(-(10**7), 10**7, max_denominator=9),
    st.sampled_from(["{}", "So there are {} left.", "$\\boxed{{{}}}$", "Add 2 and 3.\n#### {}", "答案是{}。"]),
)
def test_a_number_matches_itself_and_no_neighbour(number, form):
    assert score("math_answer", form.format(number), str(number)) == 1
    assert score("math_answer", form.format(number + Fraction(1, 2)), str(number)) == 0
    assert score("math_answer", form.format(f"{number + 1} or {number}"), str(number)) == 0


PIECES = [*"0179.,-/ ^{}()$=%x\n", "\\boxed{", "\\frac", "\\text{", " or ", "answer is ", "e", "\\approx", "٣", "万"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), st.sampled_from(["5", "x+5"]))
def test_no_reply_crashes_math_answer(text, answer):
    assert score("math_answer", text, answer) in (0, 1)


def test_multiple_choice():
    right = (
        "C | c) | (c) | C. | C: Lima | C - Lima | C is right | I pick C. | I'd go with option C. | Answer: c | "
        "The right option is:\n\n**C** | The answer is C, I believe. | \\boxed{\\textbf{(C)}} | 答案是C。 | 故选C | "
        "```text\nC\n``` | C\nA llama lives there. | C. Option A is a trap. | A and B are wrong, so C. | It's C. | "
        "Not A. The answer is C. | A) no\nB) no\nC) yes\nAnswer: C | The answer is A. Wait, the answer is C. | "
        'C. Vitamin D | {"answer": "C"} | C Lima | C, because it is in Peru. | Option C | The capital is (C) Lima.'
    )
    wrong = (
        "Not C | It isn't (C). | Option C is incorrect. | A. Option C is a trap. | A or C | C or A | C/D | A B C D | "
        "I don't think it's C. | C, though D is possible | "
        "C, D | Option A. Option C. | C. Or maybe D. | The answer is C or D. | The answer is C. It could also be B. | "
        "(C) Lima (D) Quito | C. x D. y A. z | Vitamin C helps. | It is 5 °C. | Answer: A\nAnswer: C | Clearly | "
        "\\boxed{A} \\boxed{C} | <think>The answer is C.</think>B | The answer is not C. | C is right. D is also right."
    )
    assert misjudged("multiple_choice", "C", right, wrong) == []
    assert misjudged("multiple_choice", "A", "A | The answer is A because", "A city | The answer is A city") == []
    assert misjudged("multiple_choice", ["A", "M"], "A | M", "B | A or M") == []


def test_options_can_be_named_by_their_text():
    choices = ["Quito", "Lima", "Both A and B"]
    right = "lima | The answer is Lima. | B. Lima | B. F is no option. | B"
    assert misjudged("multiple_choice", "B", right, "Quito | B. Quito | Lima or Quito", choices=choices) == []
    assert misjudged("multiple_choice", "C", "C) Both A and B | both A and B", "A and B", choices=choices) == []
    assert misjudged("exact_match", "B", "B | Lima | B. Lima | (B) Lima", "A | B. Quito", choices=choices) == []
    for layer in ("multiple_choice", "exact_match"):  # options that are letters themselves
        assert misjudged(layer, "B", "B", "A", choices=["B", "A"]) == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("東京", "東京。 | **東京**", "東京都 | 京都"),
        (["UK", "Britain"], 'uk | Britain. | ["UK","Britain"]', "UK or Britain | France"),
        ('["UK", "Britain"]', 'UK | ["UK", "Britain"]', "Brit"),
        ("[1, 2]", "[1, 2]", "1"),
        (2.5, "2.5 | 2.50", "25 | 2"),
        (0, "0", "1 | false"),
        (False, "false | No.", "true | 0"),
        ({"a": 1}, '{"a":1}', '{"a": 2}'),
        ("it's", "It’s", "its"),
        ("Oslo", "<answer>Oslo</answer>", "<answer>Rome</answer> <answer>Oslo</answer>"),
    ],
)
def test_exact_match(answer, right, wrong):
    assert misjudged("exact_match", answer, right, wrong) == []


def test_json_match_finds_the_one_value_in_a_reply():
    right = (
        '{"n": 4.5} | {"n": "4.50"} | As [1] says: {"n": 4.5} | [aside] {"n": 4.5} {sic} | {"n": 4.5}\n```\ngo(n)\n```'
    )
    wrong = '{"n": 3} or {"n": 4.5} | ```{"n": 3}``` or ```{"n": 4.5}``` | {"all": {"n": 4.5} | <think>{"n": 4.5}'
    assert misjudged("json_match", {"n": 4.5}, right, wrong) == []
    assert misjudged("json_match", {"zip": "007"}, '{"zip": "007"}', '{"zip": 7}') == []


TOOLS = [{"name": "brew", "parameters": {"properties": {"tea": {"type": "string"}, "cups": {"type": "integer"}}}}]


def call(name="brew", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    "answer",
    [
        [{"name": "brew", "arguments": {"tea": "mint"}}, {"name": "brew", "arguments": {"tea": "sage"}}],
        [{"type": "tool_use", "id": "1", "name": "brew", "input": {"tea": tea}} for tea in ("mint", "sage")],
        [{"brew": {"tea": ["sage", "mint"], "cups": ["", 1]}}, {"brew": {"tea": ["sage"]}}],
        ["brew(tea='mint')", "brew('sage')"],
        "[brew(tea='mint'), brew(tea='sage')]",
    ],
)
def test_json_match_pairs_calls_in_any_order_and_pays_nothing_for_another_function(answer):
    mint, sage = call(tea="mint"), call(tea="sage")
    expected = {
        sage + mint: 1,
        "[brew(tea='sage'), brew(tea='mint')]": 1,
        mint + call(tea="lime"): 0.75,
        call("pour", tea="mint") + call("pour", tea="sage"): 0,
        mint + sage + call(tea="lime"): 0,
        f"<think>{mint}{sage}</think>No.": 0,
        mint + "<tool_call>{": 0,
    }
    assert {text: score("json_match", text, answer, tools=TOOLS) for text in expected} == expected


def test_json_match_reads_accepted_values_only_for_calls():
    answer = [{"brew": {"tea": [{"leaf": ["Mint"], "age": ["", 2]}], "cups": [3]}}]
    assert score("json_match", call(tea={"leaf": "mint"}, cups=3), answer, tools=TOOLS) == 1
    assert score("json_match", call(tea={"leaf": "mint", "age": 5}, cups=3), answer, tools=TOOLS) == 2 / 3
    assert score("json_match", call(tea={"leaf": "mint"}), answer, tools=TOOLS) == 2 / 3
    assert score("json_match", json.dumps(answer), answer) == 1


def test_an_empty_list_with_tools_means_that_no_call_is_right():
    wrong = f"{call(tea='mint')} | brew(tea='mint') | <tool_call>{{ | <think>Hm | "
    assert misjudged("json_match", [], "I have no tool for that. | []", wrong, tools=TOOLS) == []


@pytest.mark.parametrize("sentence", ["今天的天气非常好。", "わたしは毎朝パンを食べます。", "วันนี้อากาศดีมากเลยครับ"])
def test_length_and_repetition_count_text_without_spaces(sentence):
    assert (score("length", sentence), score("repetition", sentence)) == (1, 1)
    assert score("length", sentence * 20) == 0 and score("repetition", sentence * 20) < 0.15


def test_repetition_pays_nothing_for_silence_or_one_word():
    assert [score("repetition", text) for text in ("", "no " * 9, "呵" * 50, "no")] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("length", {"minimum": 64}),
        ("json_schema", {"definition": {"$ref": "#/$defs/missing"}}),
        ("regex", {"pattern": "", "whole_reply": True}),
    ],
)
def test_options_with_which_a_layer_cannot_score_are_refused(layer, options):
    with pytest.raises(ConfigError, match=f"layers.{layer}.{next(iter(options))}"):
        BUILT_IN[layer](**options).check_options()
    BUILT_IN[layer]().check_options()


def scorer_of(*layers):
    return closing(load_config("own-data", [f"rewards.{layer}=1" for layer in layers]).make_scorer({}))


@pytest.mark.parametrize(
    ("layer", "usable", "unusable"),
    [
        (
            "math_answer",
            ["3", "y+3", "\\$2", "5 (pens)", "So 9 are left."],
            ["9:40", "2031-05-06", "May 6", "Lima", "Apollo 11", "3 +", ["1", "one"], "9:40", True],
        ),
        ("multiple_choice", ["B", "(c)", ["A", "B"]], [2, "Lima", "A or B"]),
        ("json_match", [{}, "[1]", "f(a=1)", 3], ["Lima", "{"]),
        ("exact_match", ["x", 0], [[], "<think>x"]),
    ],
)
def test_unusable_answers_are_found_by_place(layer, usable, unusable):
    with scorer_of(layer, "length") as checker:
        found = checker.unusable_answers([(answer, ()) for answer in usable + unusable])
    assert [(place - len(usable), name) for place, name, _ in found] == [(n, layer) for n in range(len(unusable))]


def test_plain_answers_are_checked_without_a_process():
    with scorer_of("math_answer", "exact_match") as checker:
        assert checker.unusable_answers([(each, ()) for each in (7, 0.5, "-3", "1,250", "2+2=4\n#### 4")]) == []
        assert not checker.sandboxes["math_answer"].running


def test_an_answer_that_takes_too_long_to_read_is_unusable(monkeypatch):
    monkeypatch.setattr(scorer, "REPLY_SECONDS", 0.2)
    with scorer_of("math_answer") as checker:
        ((place, _, why),) = checker.unusable_answers([("4", ()), ("(x+1)" * 20_000, ())])
    assert place == 1 and "takes over" in why
