"""A file alone is enough: what the planner reads in it, and what it leaves to the person."""

import csv
import json
from collections import Counter
from random import Random

import pytest

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import ConfigError
from grpo_lab.core.messages import Reply
from grpo_lab.diagnosis.planner import plan as planning
from grpo_lab.diagnosis.planner.measuring import measure
from grpo_lab.diagnosis.planner.plan import Plan, make_plan
from grpo_lab.envs.dataset.splitting import Keys, split_rows
from grpo_lab.rewards.registry import BUILT_IN
from grpo_lab.rewards.sample import Sample

TOPICS = ["billing", "Late parcel", "refund_request", "other"]
TAGS = ["red", "round", "sweet", "small", "ripe"]
TOOL = {"name": "water", "parameters": {"type": "object", "properties": {"bed": {"type": "integer"}}}}


def write_rows(path, make_row, count=80):
    rows = [make_row(number) for number in range(count)]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


def text(number):
    return f"This is what customer number {number} wrote"


def first_plan(store, path, **given):
    return next(make_plan(store, {"env.path": path} | {key.replace("__", "."): value for key, value in given.items()}))


@pytest.mark.parametrize(
    ("answer", "layer", "is_stratified"),
    [
        (lambda n: TOPICS[n % 4], "exact_match", True),
        (lambda n: n % 3, "exact_match", True),
        (lambda n: ["Paris, France", "Lima, Peru", "Oslo"][n % 3], "exact_match", True),
        (lambda n: Random(n).sample(TAGS, 2), "set_match", False),
        (lambda n: "; ".join(Random(n).sample(TAGS, 1 + n % 3)), "set_match", False),
        (lambda n: f"{1.5 * n * 100:,}", "math_answer", False),
        (lambda n: f"One and {n} make {n + 1}.\n#### {n + 1}", "math_answer", False),
        (lambda n: {"city": f"town {n}"}, "json_match", False),
        (lambda n: json.dumps([{"city": f"town {n}"}]), "json_match", False),
        (lambda n: [f"town {n}", f"the town of {n}"], "token_f1", False),
        (lambda n: f"We are sorry, customer {n}, and will write again.", "token_f1", False),
    ],
)
def test_the_layer_follows_from_the_answers(store, tmp_path, answer, layer, is_stratified):
    path = write_rows(tmp_path / "a.jsonl", lambda n: {"text": text(n), "answer": answer(n)})
    config = first_plan(store, path).config
    assert (config.rewards, config.env.stratify) == ({layer: 1.0}, is_stratified)
    assert config.warm_start.steps and config.default_checkpoint == "recommended"


def test_options_and_tool_calls_are_recognised(store, tmp_path):
    options = write_rows(tmp_path / "a.jsonl", lambda n: {"question": text(n), "choices": TAGS, "answer": TAGS[n % 5]})
    assert first_plan(store, options).config.rewards == {"multiple_choice": 1.0}
    call = [{"name": "water", "arguments": {"bed": 1}}]
    calls = write_rows(tmp_path / "b.jsonl", lambda n: {"query": text(n), "tools": [TOOL], "answers": call})
    config = first_plan(store, calls).config
    assert (config.rewards, config.env.system_prompt) == ({"json_match": 1.0}, None)


def test_columns_with_unusual_names_are_found_by_their_cells(store, tmp_path):
    def row(n):
        return {"Ticket ID": 7 * n, "Queue": TOPICS[n % 4], "Day": f"2026-01-{1 + n % 28:02}", "Mail": text(n), "v": 1}

    env = first_plan(store, write_rows(tmp_path / "a.csv", row)).config.env
    assert (env.prompt_column, env.answer_column) == ("Mail", "Queue")
    assert env.system_prompt and not any(topic in env.system_prompt for topic in TOPICS)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (lambda n: {"first": text(n), "second": text(-n), "verdict": TOPICS[n % 4]}, "env.prompt_column"),
        (lambda n: {"mail": text(n), "queue": TOPICS[n % 4], "mood": TAGS[n % 5]}, "env.answer_column"),
        (lambda n: {"question": text(n), "context": text(-n)}, "env.context_columns"),
    ],
)
def test_what_the_cells_leave_open_is_asked(store, tmp_path, row, key):
    with pytest.raises(ConfigError) as refusal:
        first_plan(store, write_rows(tmp_path / "a.csv", row))
    assert list(refusal.value.problems) == [key]


@pytest.fixture
def labelled(tmp_path):
    return write_rows(tmp_path / "tickets.csv", lambda n: {"text": text(n), "label": TOPICS[n % 4]})


@pytest.fixture
def final_plan(store, model, monkeypatch):
    def look_here(config: RunConfig, is_quiet):
        yield from ()
        return measure(config, lambda progress: None, 0.0)

    def plan(path, **given):
        given = {key.replace("__", ".") if "." not in key else key: value for key, value in given.items()}
        *_, last = make_plan(store, {"env.path": path, "model": model} | given)
        assert isinstance(last, Plan) and last.is_final
        return last

    monkeypatch.setattr(planning, "look_at", look_here)
    return plan


def test_whatever_the_person_sets_stays_and_is_not_cut_short(final_plan, labelled):
    given = {"train.max_steps": 7, "warm_start.steps": 9, "sampling.max_completion_length": 5, "eval.greedy": False}
    given |= {"env.system_prompt": "Sort it.", "rewards.token_f1": 2.0, "lora.rank": 2, "env.stratify": False}
    plan = final_plan(labelled, **given)
    config = plan.config
    assert not plan.chosen.keys() & given.keys() and config.rewards == {"token_f1": 2.0}
    assert (config.train.max_minutes, config.train.patience, config.warm_start.patience) == (None, 0, 0)
    assert not config.eval.greedy_validation
    assert "supervised tuning for 9 steps, then GRPO for 7 steps" in str(plan) and "Sort it.”" in str(plan)


@pytest.mark.parametrize(
    ("score", "source"), [("len(c)", None), ("float(p.endswith('7 wrote') and len(c) % 2)", "best_samples")]
)
def test_with_only_a_reward_the_method_follows_from_the_signal(final_plan, tmp_path, score, source):
    code = f"def own(prompts, completions, **_):\n    return [{score} for p, c in zip(prompts, completions)]\n"
    (tmp_path / "own.py").write_text(code)
    path = write_rows(tmp_path / "a.csv", lambda n: {"prompt": text(n), "topic": TOPICS[n % 4]})
    config = final_plan(path, **{f"rewards.{tmp_path}/own.py:own": 1.0, "sampling.max_completion_length": 6}).config
    assert config.env.answer_column is None
    assert (config.warm_start.source if config.warm_start.steps else None) == source


def test_answers_that_the_persons_layers_do_not_pay_are_not_imitated(final_plan, labelled):
    plan = final_plan(labelled, **{"rewards.regex": 1.0, "layers.regex.pattern": "<b>.*</b>"})
    assert plan.config.warm_start.steps == 0 and "imitating them would not help" in str(plan)


@pytest.mark.slow
def test_train_takes_a_file_and_records_the_plan(cli, store, model, labelled):
    out = cli("train", labelled, "--set", f"model={model}", "--set", "train.max_steps=1", "--set", "warm_start.steps=2")
    run = store.get(out.splitlines()[0])
    assert run.status().state == "finished" and run.steps_done("warm_start") == 2
    assert (run.config.rewards, run.config.env.stratify) == ({"exact_match": 1.0}, True)


def test_a_split_by_label_is_even_and_stays_as_rows_are_appended():
    rng = Random(0)
    labels = rng.choices("abcdefg", weights=[50, 20, 10, 10, 5, 4, 1], k=1000)
    keys = [Keys(f"row {number}", "", label) for number, label in enumerate([*labels, "only once"])]
    splits = split_rows(keys, range(0), 0.2, seed=0)
    held_out = Counter(labels[row] for row in splits["test"])
    assert all(abs(held_out[label] - 0.2 * count) < 2.5 for label, count in Counter(labels).items())
    assert 1000 in splits["train"]
    for name, rows in split_rows(keys[:400], range(0), 0.2, seed=0).items():
        assert set(rows) == {row for row in splits[name] if row < 400}


@pytest.mark.parametrize(
    ("layer", "answer", "replies"),
    [
        ("token_f1", "The Eiffel Tower", {"eiffel tower!": 1, "tower": 2 / 3, "tower tower tower": 0.4, "": 0}),
        ("token_f1", ["big cat", "lion"], {"A lion.": 1, "lion or tiger": 0.5}),
        ("token_f1", "-3.5 degrees", {"3.5 degrees": 0.5, "-3.5 degrees.": 1}),
        ("token_f1", "東京都", {"東京": 0.8}),
        ("set_match", ["red", "Ripe"], {"ripe, red.": 1, '["red", "ripe"]': 1, "- red\n- ripe": 1, "red, red": 2 / 3}),
        ("set_match", "red|ripe", {", ".join(TAGS): 4 / 7, "none": 0, "": 0}),
        ("set_match", "none", {"None.": 1, "[]": 1, "red": 0, "": 0}),
    ],
)
def test_part_credit(layer, answer, replies):
    scores = {reply: BUILT_IN[layer]().score(Sample("", Reply(reply), answer=answer)) for reply in replies}
    assert scores == pytest.approx(replies)


@pytest.mark.parametrize(("score", "limit"), [("sum(ids[:9])", 32), ("sum(ids[70:])", 96)])
def test_a_model_that_never_ends_is_cut_short_only_where_that_costs_no_reward(final_plan, tmp_path, score, limit):
    (tmp_path / "own.py").write_text(f"def own(completion_ids, **_):\n    return [{score} for ids in completion_ids]\n")
    path = write_rows(tmp_path / "a.csv", lambda n: {"prompt": text(n)})
    config = final_plan(path, **{f"rewards.{tmp_path}/own.py:own": 1.0}).config
    assert config.sampling.max_completion_length == limit
