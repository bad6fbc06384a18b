"""Rows in the layouts that public datasets use: the model sees the whole question, and the answer means what it did."""

import json
import re
from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.core.messages import ToolChat, Verbatim, messages_of, prompt_text
from grpo_lab.envs.dataset.choices import LETTERS
from grpo_lab.envs.dataset.columns import Columns
from grpo_lab.envs.dataset.examples import ExampleReader, unnested
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.dataset.tables import Label
from grpo_lab.models.chat_templates import ChatTemplate
from grpo_lab.models.encoding import Encoder
from tests.support.tiny import TAKE_PARTS, TEMPLATE, make_tokenizer

FRUIT = ["plum", "leek", "kale"]
ASKED = "Which is a fruit?"
LISTED = "Which is a fruit?\n\nA. plum\nB. leek\nC. kale"
WATER = {"name": "water", "parameters": {"type": "object", "properties": {"bed": {"type": "string"}}}}
CALL = {"name": "water", "arguments": {"bed": "herbs"}}


def read_all(rows, **options):
    rows = list(unnested(rows))
    columns = Columns(DatasetOptions(name="dataset", **options), rows)
    columns.ask_what_is_unclear()
    reader = ExampleReader(columns, rows)
    return [reader.read(row) for row in rows]


def read(row, **options):
    return read_all([row], **options)[0]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def rendered(prompt, template):
    takes_parts = template.startswith(TAKE_PARTS)
    if template != TEMPLATE and "{" not in template:
        template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    if takes_parts:
        return ChatTemplate(make_tokenizer(template), takes_parts).render(prompt, {"tools": prompt.tools})
    encoder = Encoder(make_tokenizer(template), frozenset())
    return encoder.decode_prompt(encoder.encode_prompt(prompt))


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"instruction": "Shorten.", "input": "A long day", "output": "Day"}, "Shorten.\n\nA long day", "Day"),
        ({"instruction": "Greet.", "input": "", "output": "Hi", "text": "### Greet. ### Hi"}, "Greet.", "Hi"),
        ({"question": "Who?", "answer": ["Ann", "Anna"]}, "Who?", ["Ann", "Anna"]),
        ({"question": "Who?", "answers": {"text": ["Ann", "Ann"], "answer_start": [1, 9]}}, "Who?", ["Ann"]),
        ({"question": "Who?", "answers": {"text": [], "answer_start": []}}, "Who?", None),
        ({"question": "Who?", "answer": {"value": "Ann", "aliases": ["Anna"]}}, "Who?", ["Ann", "Anna"]),
        ({"Problem": "1 - 1?", "solution": "So 0.", "Final Answer": 0}, "1 - 1?", 0),
        ({"question": "Which?", "answer": None, "label": "C"}, "Which?", "C"),
        ({"question": "Is it?", "answer": False}, "Is it?", False),
        ({"text": "Lovely", "label": Label("positive", 1)}, "Lovely", "positive"),
        ({"text": "Lost my card", "category": "cards"}, "Lost my card", "cards"),
        ({"question": "Why?", "category": "physics"}, "Why?", None),
        ({"prompt": [turn("user", "Hi")], "completion": [turn("assistant", "Hello")]}, "Hi", "Hello"),
        ({"question": [[turn("user", "Ring.")]]}, "Ring.", None),
        ({"system": "Be brief.", "query": "So?", "history": [["Hi", "Hey"]]}, "Be brief.\n\nHi\n\nHey\n\nSo?", None),
    ],
)
def test_the_question_and_its_answer(row, prompt, answer):
    example = read(row)
    assert (prompt_text(example.prompt), example.answer) == (prompt, answer)
    assert isinstance(example.answer, type(answer))


@pytest.mark.parametrize(
    "row",
    [
        {"question": ASKED, "choices": FRUIT, "answer": 0},
        {"question": ASKED, "choices": json.dumps(FRUIT), "answer": "0"},
        {"question": ASKED, "choices": FRUIT, "answer": Label("A", 0)},
        {"question": ASKED, "options": FRUIT, "answer": "Plum"},
        {"question": ASKED, "options": FRUIT, "answer": "(a)"},
        {"question": ASKED, "options": ["A)plum", "B)leek", "C)kale"], "correct": "A"},
        {"Problem": ASKED, "options": "a ) plum , b ) leek , c ) kale", "correct": "a"},
        {"question": ASKED, "options": dict(zip("ABC", FRUIT, strict=True)), "answer": "plum", "answer_idx": "A"},
        {"question": ASKED, "choices": {"text": FRUIT, "label": ["1", "2", "3"]}, "answerKey": "1"},
        {
            "question": {
                "stem": ASKED,
                "choices": [{"text": t, "label": n} for t, n in zip(FRUIT, "ABC", strict=True)],
            },
            "answerKey": "A",
        },
        {"question": ASKED, "A": "plum", "B": "leek", "C": "kale", "D": "", "answer": "A"},
        {"question": ASKED, "opa": "plum", "opb": "leek", "opc": "kale", "cop": 0},
        {"ctx": ASKED, "endings": FRUIT, "label": "0"},
        {"question": LISTED, "choices": FRUIT, "answer": 0},
    ],
)
def test_options_are_sent_once_and_the_answer_is_their_letter(row):
    example = read(row)
    assert (prompt_text(example.prompt), example.answer, list(example.choices)) == (LISTED, "A", FRUIT)


@pytest.mark.parametrize(
    "options",
    [
        {"target_scores": {"plum": 1, "leek": 0, "kale": 0}},
        {"mc1_targets": {"choices": FRUIT, "labels": [1, 0, 0]}},
        {"correct_answer": "plum", "distractor1": "leek", "distractor2": "kale"},
    ],
)
def test_a_right_option_that_is_always_listed_first_is_moved(options):
    text = json.dumps({"question": ASKED, **options})
    examples = read_all([json.loads(text.replace("kale", f"kale {number}")) for number in range(30)])
    assert {each.answer for each in examples} == set("ABC")
    assert all(f"{each.answer}. plum" in prompt_text(each.prompt) for each in examples)


@given(st.lists(st.integers(0, 3), max_size=20), st.sampled_from([0, 1, "letter", "text"]), st.booleans())
def test_the_table_shows_how_its_answers_name_an_option(places, naming, as_text):
    places, numbers = [0, 3, *places], ["2", "3", "1", "7"]
    names = {0: range(4), 1: range(1, 5), "letter": LETTERS, "text": numbers}[naming]
    answers = [str(names[place]) if as_text else names[place] for place in places]
    examples = read_all([{"question": ASKED, "choices": numbers, "answer": answer} for answer in answers])
    assert [each.answer for each in examples] == [LETTERS[place] for place in places]


def test_answers_that_can_be_read_two_ways_are_asked_about():
    rows = [{"question": ASKED, "choices": ["2", "3", "1"], "answer": answer} for answer in (1, 2)]
    with pytest.raises(ConfigError, match=r"env\.answer_format: .*index_from_0, index_from_1, text"):
        read_all(rows)
    assert [each.answer for each in read_all(rows, answer_format="text")] == ["C", "A"]


def test_an_answer_that_is_no_option_is_refused_and_a_hidden_one_is_missing():
    rows = [{"question": ASKED, "choices": FRUIT, "answer": answer} for answer in ("A", "C", -1)]
    assert [each.answer for each in read_all(rows)] == ["A", "C", None]
    with pytest.raises(InputError, match="'E' is none of its 3 options"):
        read_all([*rows, rows[0] | {"answer": "E"}])


def test_a_template_places_the_options_or_is_followed_by_them():
    row = {"question": ASKED, "choices": FRUIT, "answer": 2}
    for template in ("{question}\n\n{choices}", "{question}"):
        example = read(row, prompt_template=template)
        assert (prompt_text(example.prompt), example.answer) == (LISTED, "C")
    assert read({"a": 1, "b": 2, "answer": 1}, prompt_template="Is {a} below {b}?").answer == 1


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, "The door is teal.") for name in ("context", "Passage", "body", "input", "sourceText", "instruction")),
        ("documents", ["The door is teal."]),
        ("Artikel", "The door is teal. " * 20),
    ],
)
def test_a_column_that_may_be_part_of_the_question_is_asked_about(name, cell):
    row = {"question": "Which colour?", name: cell, "answer": "teal"}
    with pytest.raises(ConfigError, match=f'set this to "{name}"'):
        read(row)
    assert "The door is teal." in prompt_text(read(row, context_columns=name).prompt)
    for choice in ({"context_columns": "none"}, {"prompt_column": "question"}):
        assert prompt_text(read(row, **choice).prompt) == "Which colour?"


def test_a_passage_is_asked_about_though_few_rows_have_one():
    rows = [{"question": f"Which colour, {n}?", "context": "Teal." if n == 777 else None} for n in range(1000)]
    with pytest.raises(ConfigError, match="context may be part"):
        read_all(rows)
    with pytest.raises(ConfigError, match="context may be part"):
        Columns(DatasetOptions(name="dataset"), rows[:500]).ask_what_is_unclear(has_more_rows=True)


def test_an_article_of_paragraphs_gives_a_row_for_each_question():
    questions = [{"question": f"{who}?", "answers": [{"text": who, "answer_start": 0}]} for who in ("Ann", "Bo")]
    article = {"title": "Us", "paragraphs": [{"context": "Ann met Bo.", "qas": questions}]}
    examples = read_all([article], context_columns="context")
    assert [(each.question, each.answer) for each in examples] == [
        ("Ann met Bo.\n\nAnn?", ["Ann"]),
        ("Ann met Bo.\n\nBo?", ["Bo"]),
    ]


def test_other_columns_are_named_and_not_asked_about():
    row = {
        "question_id": "q7",
        "question": "Why?",
        "answer": "So",
        "question_topic": "doors",
        "explanation": "As it is. " * 40,
    }
    columns = Columns(DatasetOptions(name="dataset"), [row])
    columns.ask_what_is_unclear()
    assert columns.describe().endswith("It does not see: question_id, question_topic, explanation.")


def test_a_task_may_have_no_answer():
    row = {"nums": [3, 4], "target": 7}
    example = read(row, prompt_template="Make {target} from {nums}")
    assert (prompt_text(example.prompt), example.answer, example.row) == ("Make 7 from [3, 4]", None, row)
    assert read({"prompt": "Hum.", "label": "x"}, answer_column="none").answer is None
    with pytest.raises(ConfigError, match="would show the model the answer"):
        read(row, prompt_template="Make {target}", answer_column="target")


SHAREGPT = [
    {"from": "human", "value": "Water the herbs."},
    {"from": "function_call", "value": json.dumps(CALL)},
    {"from": "observation", "value": '{"litres": 31}'},
    {"from": "gpt", "value": "Soaked."},
    {"from": "human", "value": "Once more."},
    {"from": "function_call", "value": json.dumps(CALL)},
]
AS_JSON_TEXT = {"type": "function", "function": {"name": "water", "arguments": '{"bed": "herbs"}'}}
OPENAI = [
    turn("user", [{"type": "text", "text": "Water the herbs."}], tool_calls=None),
    turn("assistant", None, tool_calls=[AS_JSON_TEXT]),
    turn("tool", {"litres": 31}),
    turn("assistant", "Soaked."),
    turn("user", "Once more."),
    turn("assistant", None, function_call=AS_JSON_TEXT["function"]),
]
USE = {"type": "tool_use", "name": "water", "input": {"bed": "herbs"}}
ANTHROPIC = [
    turn("user", "Water the herbs."),
    turn("assistant", [{"type": "thinking", "thinking": "Dry."}, USE]),
    turn("user", [{"type": "tool_result", "content": '{"litres": 31}'}]),
    turn("assistant", [{"type": "text", "text": "Soaked."}]),
    turn("user", "Once more."),
    turn("assistant", [USE]),
]


@pytest.mark.parametrize("turns", [SHAREGPT, OPENAI, ANTHROPIC, json.dumps(OPENAI)])
def test_every_layout_of_a_conversation_with_tools_reads_the_same(turns):
    example = read({"conversations": turns, "tools": json.dumps([WATER])})
    assert example.answer == [CALL]
    assert example.prompt.tools == [{"type": "function", "function": WATER | {"description": ""}}]
    assert example.prompt.messages == [
        turn("user", "Water the herbs."),
        turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
        turn("tool", '{"litres": 31}'),
        turn("assistant", "Soaked."),
        turn("user", "Once more."),
    ]


TEMPLATES = sorted(file.stem for file in (Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
PUBLISHED = [name for name in TEMPLATES if not name.endswith("_training")]  # the others are TRL's edits of these


@pytest.mark.parametrize("template", PUBLISHED)
def test_real_templates_get_every_turn_with_its_calls_and_results(template):
    text = rendered(read({"conversations": SHAREGPT, "tools": [WATER]}).prompt, template)
    assert all(part in text for part in ("Water the herbs.", "litres", "Soaked.", "Once more."))
    assert text.count("herbs") == 2 and text.count("water") >= 2


def call_to(bed, **others):
    return {"type": "function", "function": {"name": "water", "arguments": {"bed": bed}}, **others}


PARALLEL = [
    turn("system", "Spare the well."),
    turn("user", "Do both."),
    turn("assistant", "", tool_calls=[call_to("leeks", id="call_first_one"), call_to("kale", id="call_second_one")]),
    turn("tool", "drenched", tool_call_id="call_second_one"),
    turn("tool", "parched", tool_call_id="call_first_one"),
]


@pytest.mark.parametrize("template", PUBLISHED)
def test_real_templates_get_a_system_turn_and_parallel_calls_that_end_in_their_results(template):
    text = rendered(read({"messages": PARALLEL, "tools": [WATER]}).prompt, template)
    for part in ("Spare the well.", "Do both.", "leeks", "kale", "drenched", "parched"):
        assert part in text


@pytest.mark.parametrize("template", ["gptoss", "llama3_1"])
def test_a_template_with_one_call_a_turn_gets_each_call_with_its_result(template):
    text = rendered(PARALLEL, template)
    assert re.findall("leeks|kale|drenched|parched", text) == ["leeks", "parched", "kale", "drenched"]


@pytest.mark.parametrize("template", ["gemma4", "qwen3"])
def test_parallel_calls_stay_in_one_turn_where_the_template_takes_them(template):
    text = rendered(PARALLEL, template)
    assert re.findall("leeks|kale|drenched|parched", text) == ["leeks", "kale", "drenched", "parched"]


def test_ids_are_replaced_only_for_a_template_that_refuses_them_and_results_keep_their_calls():
    shows_ids = (
        "{% for m in messages %}{{ m.content }} {{ m.tool_call_id }}{% for call in m.tool_calls or [] %}"
        "{% if call.id | length > LONGEST %}{{ raise_exception('too long') }}{% endif %}"
        "{{ call.function }} {{ call.id }}{% endfor %}{% endfor %}"
    )
    assert "drenched call_second_one" in rendered(PARALLEL, shows_ids.replace("LONGEST", "99"))
    text = rendered(PARALLEL, shows_ids.replace("LONGEST", "9"))
    assert text.endswith("'kale'}} call00002drenched call00002parched call00001")


def test_a_template_that_only_names_tools_has_them_listed_except_in_a_run_of_format_1():
    template, asked = "{# tools #}" + TEMPLATE, [turn("user", "Go.")]
    assert "water" in rendered(ToolChat(asked, [WATER]), template)
    assert rendered(ToolChat(Verbatim(asked), [WATER]), template) == rendered(asked, template)


@pytest.mark.parametrize("template", ["qwen3", "llama3_2", "qwen2_5"])
def test_an_environments_text_parts_reach_a_text_model_as_text(template):
    parts = [turn("user", [{"type": "text", "text": "Which jar?"}])]
    assert rendered(parts, template) == rendered([turn("user", "Which jar?")], template)


def test_a_template_with_no_system_role_gets_that_text_in_the_first_turn():
    assert "user\nBe brief.\n\nWhy?" in rendered([turn("system", "Be brief."), turn("user", "Why?")], "gemma")


def test_a_message_that_the_template_drops_is_refused():
    with pytest.raises(InputError, match=r"leaves out message 1, of the role 'narrator': 'Night falls"):
        rendered([turn("narrator", "Night falls."), turn("user", "Go on.")], "qwen3")
    with pytest.raises(InputError, match="leaves out message 1, of the role 'user'"):
        rendered([turn("user", "A rather long question")], "{{ messages[0].content[:8] }}")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"question": [[turn("user", "One")], [turn("user", "Two")]]}, "2 rounds of messages"),
        ({"messages": [turn("user", [{"type": "input_audio", "input_audio": {}}])]}, "the type 'input_audio'"),
        ({"messages": [turn("user", [{"type": "image"}, {"type": "text", "text": "This?"}])]}, "place for an image"),
        ({"messages": [{"who": "me", "says": "Hi"}]}, "needs a role and content, but has: who, says"),
    ],
)
def test_a_conversation_that_cannot_be_sent_whole_is_refused(row, problem):
    with pytest.raises(InputError, match=problem):
        read(row)


def test_tool_schemas_in_pythons_words_become_json_schemas():
    own = {"name": "fill", "description": "Fill.", "parameters": {"litres": {"type": "float"}}}
    typed = own | {"parameters": {"type": "dict", "properties": own["parameters"]}}
    for tools in ({"function": [typed]}, {"tools": json.dumps([own])}):
        (tool,) = read({"question": "Fill it.", **tools}).prompt.tools
        assert tool["function"]["parameters"] == {"type": "object", "properties": {"litres": {"type": "number"}}}


@pytest.mark.parametrize(
    ("closing", "options", "ending"),
    [
        ([turn("assistant", "Let me see.\n<think>")], {}, "assistant\nLet me see.\n<think>"),
        ([turn("assistant", "It is", prefix=True)], {}, "assistant\nIt is"),
        ([turn("assistant", "It is")], {"closing_turn": "prefill"}, "assistant\nIt is"),
        ([], {"prefill": "It is"}, "assistant\nIt is"),
        ([turn("assistant", "It is")], {}, "assistant\n"),
    ],
)
def test_an_opening_of_the_reply_is_kept_as_a_prefill(closing, options, ending):
    example = read({"messages": [turn("user", "Which?"), *closing], "answer": "4"}, **options)
    assert rendered(example.prompt, TEMPLATE) == f"<s>user\nWhich?<|end|>{ending}" and example.answer == "4"


def test_one_closing_turn_beside_many_answers_is_a_prefill():
    rows = [{"prompt": [turn("user", f"{n}?"), turn("assistant", "It is")], "answer": n} for n in range(6)]
    example = read_all(rows)[0]
    assert messages_of(example.prompt)[-1]["prefill"] and example.demonstration is None
    opened = rendered(read({"prompt": "Which?"}, prefill="<think>\nWell,").prompt, "qwen3_5_think")
    assert opened.endswith("assistant\n<think>\nWell,")
