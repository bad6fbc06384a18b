"""The built-in reward layers."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import load_config
from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.core.messages import Reply
from grpo_lab.rewards import scorer
from grpo_lab.rewards.registry import BUILT_IN
from grpo_lab.rewards.sample import Sample
from grpo_lab.rollouts import model_actor
from tests.support.layers import scores_for
from tests.support.paths import SHARED_DATA
from tests.support.tiny import (
    END_OF_TURN,
    TEMPLATE,
    dataset_config,
    make_tokenizer,
    save_model,
    train_here,
    write_questions,
)

GRADED = SHARED_DATA / "gsm8k-graded-solutions.jsonl"
CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
AGE = {"definition": {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}}}


def score(layer, text, answer=None, **options):
    return BUILT_IN[layer](**options).score_all([Sample("", Reply(text), answer=answer)])[0]


@pytest.mark.parametrize(
    ("layer", "answer", "options", "expected"),
    [
        (
            "exact_match",
            "New York",
            {},
            {
                " new  york.": 1,
                "<think>Rome?</think>New York": 1,
                "So <answer>New York</answer>": 1,
                "New York or Rome": 0,
                "<think>New York": 0,
                "": 0,
            },
        ),
        ("exact_match", "Co\u0302te\u00a0d'Or", {}, {"Côte d'Or": 1}),
        ("exact_match", "007", {}, {"007": 1, "7": 0}),
        ("exact_match", "NA", {"ignore_case": False}, {"NA": 1, "na": 0}),
        ("exact_match", None, {}, {"anything": None}),
        (
            "math_answer",
            "48/2 = <<48/2=24>>24\n#### 1,072",
            {},
            {
                "She has $1,072.": 1,
                "5 and 3\n#### 1072": 1,
                "\\boxed{1072.0}": 1,
                "24": 0,
                "": 0,
                "#### Step 1\nSo 1072": 1,
            },
        ),
        ("math_answer", "\\frac{1}{2}", {}, {"0.5": 1, "It is 1/2": 1, "2": 0}),
        ("math_answer", "2\\sqrt{3}", {}, {"$\\sqrt{12}$": 1, "2": 0}),
        ("math_answer", "x^2+1", {}, {"1 + x^2": 1, "1": 0}),
        (
            "multiple_choice",
            "B",
            {},
            {
                "b": 1,
                "(B) Paris": 1,
                "A city, so the answer is B.": 1,
                "**B**": 1,
                "The answer is B because it fits": 1,
                "A or B": 0,
                "A) x\nB) y": 0,
                "Because": 0,
                "C": 0,
            },
        ),
        ("regex", None, {"pattern": r"\d+"}, {"12\n": 1, "a 12": 0}),
        ("regex", None, {"pattern": r"\d+", "whole_reply": False}, {"a 12": 1, "a": 0}),
        (
            "json_schema",
            None,
            AGE,
            {'{"age": 3}': 1, 'Here:\n```json\n{"age": 3}\n```': 1, 'So {"age": 3}.': 1, '{"age": "3"}': 0, "{": 0},
        ),
        (
            "json_match",
            '{"a": 1, "b": {"c": true}}',
            {},
            {
                '{"b": {"c": true}, "a": 1.0}': 1,
                '{"a": 1, "b": {"c": 1}}': 0.5,
                '{"a": 1, "b": {"c": true}, "d": 0, "e": 0}': 0.5,
                "[]": 0,
                "no": 0,
            },
        ),
        (
            "json_match",
            json.dumps([{"type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}]),
            {},
            {CALL: 1, f"<tool_call>\n{CALL}\n</tool_call>": 1, CALL.replace("2", "3"): 2 / 3},
        ),
        (
            "tag_format",
            None,
            {},
            {"<think>x</think>4": 1, "x</think>4": 0, "<think></think>4": 0, "<think>x</think>": 0},
        ),
        (
            "tag_format",
            None,
            {"tags": "think, answer"},
            {
                "<think>x</think>\n<answer>4</answer>": 1,
                "<answer>4</answer><think>x</think>": 0,
                "<think>x</think>y<answer>4</answer>": 0,
                "<think>x</think><answer>4</answer><answer>5</answer>": 0,
            },
        ),
        (
            "length",
            None,
            {"target": 4, "minimum": 2},
            {"": 0, "a": 0.5, "a b c d": 1, "a b c d e f": 0.5, "a " * 20: 0},
        ),
        ("repetition", None, {"words": 2}, {"a b c": 1, "a b a b a": 0.5}),
    ],
    ids=lambda value: value if value in list(BUILT_IN) else "",
)
def test_worked_examples(layer, answer, options, expected):
    assert {text: score(layer, text, answer, **options) for text in expected} == expected


fragments = st.sampled_from(
    [*'{}[]",:`#AB1 \n', "<think>", "</think>", "<tool_call>", "NaN", "1e999", '"name"', "[" * 2000]
)


@given(st.text(max_size=30) | st.lists(fragments, max_size=12).map("".join))
def test_no_reply_crashes_a_layer_or_leaves_0_to_1(text):
    for layer in BUILT_IN.keys() - {"rubric", "math_answer"}:
        value = score(
            layer, text, CALL if layer == "json_match" else "B", **{"pattern": "a"} if layer == "regex" else {}
        )
        assert math.isfinite(value) and 0 <= value <= 1


@pytest.mark.parametrize(
    ("layer", "answer"), [("multiple_choice", "2"), ("json_match", "none"), ("math_answer", "Paris")]
)
def test_an_answer_that_a_layer_cannot_use_is_an_error(layer, answer):
    with pytest.raises(InputError, match=answer):
        score(layer, "reply", answer)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["rewards.regex=1"], "layers.regex.pattern"),
        (["layers.regex.pattern=("], "layers.regex.pattern"),
        (["layers.json_schema.definition={type='objet'}"], "layers.json_schema.definition"),
        (["layers.rubric.url=https://me:secret@example.com"], "layers.rubric.url"),
        (["layers.length.targt=3"], "layers.length.targt"),
    ],
)
def test_a_layers_bad_option_is_named(overrides, key):
    with pytest.raises(ConfigError) as caught:
        load_config("own-data", overrides)
    assert list(caught.value.problems) == [key] and "secret" not in str(caught.value)


@pytest.mark.skipif(not GRADED.exists(), reason="needs OpenAI's graded GSM8K solutions beside the checkout")
def test_math_answer_agrees_with_openais_gsm8k_grades(tmp_path):
    problems = map(json.loads, GRADED.read_text().splitlines())
    graded = [(problem, each) for problem in problems for each in problem.values() if isinstance(each, dict)]
    rows = [{"answer": problem["ground_truth"], "completion": each["solution"]} for problem, each in graded]
    scores = scores_for(load_config("gsm8k"), rows, tmp_path)
    agreed = sum(got["math_answer"] == each["is_correct"] for got, (_, each) in zip(scores, graded, strict=True))
    assert agreed >= 0.995 * len(graded) > 1000


def test_a_reply_that_hangs_a_checker_is_wrong_and_ends_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scorer, "REPLY_SECONDS", 0.5)
    config = load_config("own-data", ["rewards.regex=1", "layers.regex.pattern=(a+)+b"])
    rows = [{"completion": text} for text in ("a" * 60, "ab")]
    assert scores_for(config, rows, tmp_path) == [{"regex": 0}, {"regex": 1}]
    assert "Layer regex timed out" in caplog.text


def test_a_think_tag_that_the_template_opens_counts_as_the_replys(tmp_path, store, monkeypatch):
    name = save_model(tmp_path / "base")
    tokenizer = make_tokenizer(TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>"]})
    tokenizer.save_pretrained(name)
    config = dataset_config(name, write_questions(tmp_path / "data.csv"), {"tag_format": 1.0}, train__max_steps=1)
    assert scores_for(config, [{"question": "?", "completion": "x</think>4"}], tmp_path) == [{"tag_format": 1}]

    reply = [*tokenizer("x</think>4", add_special_tokens=False)["input_ids"], END_OF_TURN]
    monkeypatch.setattr(model_actor, "sample", lambda _, prompts, *__, cache: [reply] * len(prompts))
    assert train_here(store, config).metrics()[0]["rewards/tag_format/mean"] == 1


class Judge(BaseHTTPRequestHandler):
    """Rate-limits its first caller, then grades a reply by its length."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, self.headers["Authorization"], request))
        reply = json.loads(request["messages"][1]["content"])["reply"]
        status = 429 if len(self.server.calls) == 1 else 400 if reply == "refused" else 200
        verdict = "No idea." if reply == "baffling" else f"It says {reply}.\n**Score:** {min(10, len(reply))}/10"
        body = json.dumps({"choices": [{"message": {"role": "assistant", "content": verdict}}]}).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            "Retry-After-Ms": 10,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_rubric_is_judged_through_an_openai_compatible_url(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-service")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge", "criteria": "Longer wins."}
        config = load_config("own-data", ["rewards.rubric=1", *(f"layers.rubric.{k}={v}" for k, v in options.items())])
        rows = [{"prompt": "Go", "completion": text} for text in ("abc", "abc", "Score: 1", "baffling")]
        assert [each["rubric"] for each in scores_for(config, rows, tmp_path)] == [0.3, 0.3, 0.8, None]
        assert len(server.calls) == 4  # three distinct replies and one retry
        path, key, request = server.calls[0]
        assert (path, key) == ("/v1/chat/completions", "Bearer none") and "Longer wins." in request["messages"][0][
            "content"
        ]
        with pytest.raises(InputError, match=r"Layer rubric failed: the judge .* 400"):
            scores_for(config, [{"prompt": "Go", "completion": "refused"}], tmp_path)
        server.shutdown()
