"""Replies in each model's own format, as its real chat template writes them."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import add_response_schema

from grpo_lab.config.loading import load_config
from grpo_lab.core.messages import Reply
from grpo_lab.rewards.extraction import extract_json, final_answer
from grpo_lab.rewards.replies import parse_reply
from grpo_lab.rollouts.task import Task
from tests.support.layers import score, scores_for
from tests.support.tiny import TAKE_PARTS, dataset_config, make_tokenizer, save_model, write_questions

FOLDER = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = {
    file.stem: file.read_text(encoding="utf-8")
    for file in sorted(FOLDER.glob("*.jinja"))
    if "training" not in file.stem
}
# The others have no way to write a call. mistral_v2 gathers a turn's `tool_calls`, and never writes them.
WITH_CALLS = [name for name, text in TEMPLATES.items() if "tool_calls" in text and name != "mistral_v2"]
ARGUMENTS = {"bed": "12", "note": "dry, (very)", "litres": 2.5, "warm": False, "days": [1, 2], "hose": {"size": 3}}
TYPES = dict(zip(ARGUMENTS, ["string", "string", "number", "boolean", "array", "object"], strict=True))
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "water", "description": "Water.", "parameters": PARAMETERS}}]
CALL = {"name": "water", "arguments": ARGUMENTS}
GUESS = "The answer is A."


def written(name, **message):
    """What the model would write for this turn."""
    question = [{"role": "user", "content": "Go."}]
    turn = {"role": "assistant", "content": "", "reasoning_content": GUESS, "thinking": GUESS, **message}
    if name.startswith(TAKE_PARTS):
        for each in (*question, turn):
            each["content"] = [{"type": "text", "text": each["content"]}]
    texts = []
    for messages in (question, [*question, turn]):
        options = {"bos_token": "", "eos_token": "</s>", "add_generation_prompt": len(messages) == 1}
        rendered, _ = render_jinja_template([messages], TOOLS, chat_template=TEMPLATES[name], **options)
        texts.append(rendered[0].rpartition("Go.")[2])
    prompt, whole = texts
    header = re.split(r"</?think>|<\|channel>thought", prompt)[0].rstrip()  # a prompt may open or close the thinking
    assert whole.startswith(header)
    reply = whole.removeprefix(header).removesuffix(prompt)  # one template always begins a further turn
    return reply.partition("</s>")[0]  # where sampling stops


def written_calls(name, *calls):
    content = None if name.startswith(("deepseekv3_v3", "deepseek_r1")) else ""  # or these leave the calls out
    if name.startswith(("deepseekv3", "deepseek_r1")):  # these take arguments as JSON text
        calls = [call | {"arguments": json.dumps(call["arguments"])} for call in calls]
    listed = [{"id": f"call0000{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    return written(name, content=content, tool_calls=listed)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_is_read_back_and_a_guess_in_the_thinking_is_not_paid(name):
    reply = written(name, content="C")
    thinks = GUESS in reply
    parsed = parse_reply(reply)
    assert (parsed.thinking, parsed.text) == (GUESS if thinks else "", "C")
    assert [score("multiple_choice", reply, letter) for letter in "AC"] == [0, 1]
    assert (score("exact_match", reply, "C"), score("tag_format", reply)) == (1, thinks)
    assert extract_json(written(name, content='{"go": 1}')) == {"go": 1}
    if thinks:
        assert final_answer(reply[: reply.index(GUESS) + len(GUESS)]) == ""


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_is_read_back_with_its_types_and_no_part_of_it_is_another_call(name):
    reply = written_calls(name, CALL)
    parsed = parse_reply(reply, TOOLS)
    assert parsed.calls == [CALL] and GUESS not in parsed.text
    for end in range(len(reply)):
        assert list(parse_reply(reply[:end], TOOLS).calls) in ([], [CALL]), reply[:end]


# The templates of gpt-oss and Llama 3 write one call a turn.
@pytest.mark.parametrize("name", [name for name in WITH_CALLS if not name.startswith(("gptoss", "llama3"))])
def test_parallel_calls_are_read_back_and_leave_no_markup(name):
    calls = [{"name": "water", "arguments": arguments} for arguments in ({"note": "a < b & c"}, {})]
    parsed = parse_reply(written_calls(name, *calls), TOOLS)
    assert (parsed.calls, parsed.text) == (calls, "")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gemma4", "lfm2_2_5"])
def test_parallel_calls_are_read_as_trl_reads_them(name):
    calls = [{"type": "function", "function": {"name": "water", "arguments": {"bed": bed}}} for bed in ("a b", "c")]
    reply = written(name, tool_calls=calls)
    by_trl = add_response_schema(make_tokenizer(TEMPLATES[name])).parse_response(reply, prefix="")
    assert parse_reply(reply, TOOLS).calls == [each["function"] for each in by_trl["tool_calls"]]


@pytest.mark.parametrize(
    "reply",
    [
        '[THINK]Hm.[/THINK][TOOL_CALLS]water[ARGS]{"bed": "a"}',
        '[TOOL_CALLS] [{"name": "water", "arguments": {"bed": "a"}, "id": "abcdefghi"}]',
        '<|channel|>commentary to=functions.water <|constrain|>json<|message|>{"bed": "a"}',
        '<|python_tag|>{"name": "water", "parameters": {"bed": "a"}}',
        '<function=water>{"bed": "a"}</function>',
        "<tool_call>water<arg_key>bed</arg_key><arg_value>a</arg_value></tool_call>",
        '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "water", "parameters": {"bed": "a"}}]<|END_ACTION|>',
        '<|tool_call_start|>[water(bed="a")]<|tool_call_end|>',
    ],
)
def test_formats_that_trl_has_no_template_for(reply):
    assert extract_json(reply)["name"] == "water"
    assert parse_reply(reply, TOOLS).calls == [{"name": "water", "arguments": {"bed": "a"}}]


MARKS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>"),
    *("</parameter>", "<|tool_call>call:f", "<tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>", "f(", "a="),
    *("<function_calls>", '<function name="f">', '<param name="a">', "</param>", "<|content_text|>"),
    *("<|channel|>", "<|message|>", " to=f", "[TOOL_CALLS]", '{"name": "f"', "1e999", "[" * 500, "-" * 3000),
    *"{}[]()\"',1f\0\1\ud800",
]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(MARKS), max_size=9).map("".join))
def test_no_reply_raises(reply):
    json.dumps(parse_reply(reply, TOOLS).calls, allow_nan=False)


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if name in ("olmo3_instruct", "lfm2_2_5", "gemma4")])
def test_names_that_python_refuses_and_code_in_a_string_are_read_back(name):
    call = {"name": "rail.get-fare", "arguments": {"from": 'f(a="b"), {c:1}', "max-stops": 2}}
    assert parse_reply(written_calls(name, call)).calls == [call]


def test_a_closing_tag_inside_cdata_is_text():
    call = '<function name="water"><param name="note"><![CDATA[a</function>b]]></param></function>'
    assert parse_reply(call * 2, TOOLS).calls == [{"name": "water", "arguments": {"note": "a</function>b"}}] * 2


def test_xml_that_is_no_call_stays_text():
    reply = '<function name="area"><returns>float</returns></function>'
    assert parse_reply(reply, TOOLS) == (reply, "", reply, [], False)


def test_marks_inside_json_are_text():
    assert extract_json('{"tag": "</think><tool_call>"}') == {"tag": "</think><tool_call>"}


def test_scoring_needs_no_tokenizer_and_functions_get_the_parsed_message(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def mine(completions, **_):\n"
        "    message = completions[0][0]\n"
        "    call = message['tool_calls'][0]['function']\n"
        "    return [message['content'].startswith('<think>') and call['arguments']['litres']]"
    )
    overrides = ["model=no/such-model", "rewards.json_match=1", f"rewards.{tmp_path / 'mine.py'}:mine=1"]
    reply = written_calls("gptoss", CALL)
    row = {"prompt": "Go.", "tools": TOOLS, "answer": CALL, "completion": reply}
    (layers,) = scores_for(load_config("own-data", overrides), [row], tmp_path)
    assert (layers["json_match"], layers["mine"]) == (1, 2.5)


def test_a_tokenizers_own_response_template_reads_an_unknown_format(tmp_path):
    name = save_model(tmp_path / "base")
    tokenizer = make_tokenizer()
    fields = {"thinking": {"open": "<|muse|>", "close": "<|speak|>"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    tokenizer.save_pretrained(name)
    with closing(Task(dataset_config(name, write_questions(tmp_path / "data.csv"), {"exact_match": 1.0}))) as task:
        assert task.parse(Reply("<|muse|>3?<|speak|>4"), "").text == "4"
        assert task.parse(Reply("<|muse|>3"), "").text == ""
