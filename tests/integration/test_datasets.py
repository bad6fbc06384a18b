"""From rows to prompts, splits and runs."""

import json
import shutil

import pytest
from datasets import ClassLabel, Dataset
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import load_config
from grpo_lab.config.sections import Decoding
from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.core.files import read_records
from grpo_lab.diagnosis.preview import preview
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.dataset.splitting import Keys, split_rows, twin_key
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.hub.export import export_run
from grpo_lab.inference.handlers import handle
from grpo_lab.inference.messages import ChatRequest, PlayRequest
from grpo_lab.models import sampler
from grpo_lab.models.loading import load_base
from grpo_lab.rollouts import model_actor
from grpo_lab.rollouts.collector import collect
from grpo_lab.runs.choices import choose
from grpo_lab.training import gradients
from tests.support.runs import assert_same_run, resume_here
from tests.support.stand_in_hub import Repo
from tests.support.tiny import (
    TEMPLATE,
    dataset_config,
    held_out_of,
    make_tokenizer,
    save_model,
    stopping_at,
    task_of,
    train_here,
    write_questions,
)

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"default": None}}}]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def previewed(model, path, **changes):
    *_, shown = preview(dataset_config(model, path, **changes))
    return shown


@pytest.mark.parametrize(
    ("row", "changes", "expected"),
    [
        ({"Question ": "Why?", "ANSWER": "7"}, {}, "<s>user\nWhy?<|end|>assistant\n"),
        (
            {"Q": "Why?"},
            {"env__prompt_column": "q", "env__system_prompt": "Be brief."},
            "<s>system\nBe brief.<|end|>user\nWhy?<|end|>assistant\n",
        ),
        (
            {"a": "{b}", "B": 2},
            {"env__prompt_template": 'Add {A} to {b} as {"sum": 0}'},
            '<s>user\nAdd {b} to 2 as {"sum": 0}<|end|>assistant\n',
        ),
        (
            {"q": "1", "answer": "2"},
            {"env__prompt_template": "{q} {{answer}}"},
            "<s>user\n1 {answer}<|end|>assistant\n",
        ),
        ({"prompt": "Once upon"}, {"env__raw_prompt": True}, "<s>Once upon"),
        ({"messages": '[{"role": "user", "content": "Why?"}]'}, {}, "<s>user\nWhy?<|end|>assistant\n"),
        (
            {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Secret"}]},
            {},
            "<s>user\nWhy?<|end|>assistant\n",
        ),
    ],
)
def test_the_preview_shows_the_exact_prompt(row, changes, expected, model, tmp_path):
    assert previewed(model, write_rows(tmp_path / "data.jsonl", [row]), **changes).prompt == expected


def test_a_rows_tools_reach_a_template_that_knows_nothing_of_tools(model, tmp_path):
    assert "look_up" in previewed(model, write_rows(tmp_path / "data.jsonl", [{"prompt": "Go", "tools": TOOLS}])).prompt


def test_a_preview_reads_only_the_first_rows(model, tmp_path):
    path = write_questions(tmp_path / "data.csv", 1500)
    path.write_text(path.read_text() + "a,line,with,too,many,cells\n")
    shown = previewed(model, path)
    assert shown.options["answer_column"] == "answer" and shown.notes[0].startswith("Of the first 1,000 rows")
    with pytest.raises(InputError, match="line 1502"):
        task_of(dataset_config(model, path))


@pytest.mark.parametrize(
    ("header", "changes", "key", "message"),
    [
        ("frage,antwort", {}, "env.prompt_column", "frage, antwort"),
        ("question,answer", {"env__answer_column": "anwser"}, "env.answer_column", "Did you mean answer?"),
        ("question,answer", {"env__prompt_template": "{qestion}"}, "env.prompt_template", "Did you mean question?"),
        (
            "question,answer",
            {"env__prompt_template": "{question} \\boxed{answer}"},
            "env.prompt_template",
            "{{answer}}",
        ),
        ("question,notes", {}, "rewards.exact_match", "Choose an answer column"),
        ("question,notes", {"warm_start__steps": 5}, "warm_start.steps", "demonstration column"),
        ("question,answer", {"env__test_path": "missing.csv"}, "env.test_path", "missing.csv"),
    ],
)
def test_a_mismatch_is_refused_before_a_run_is_made(header, changes, key, message, model, tmp_path):
    (tmp_path / "data.csv").write_text(f"{header}\na,b\n")
    with pytest.raises(ConfigError) as caught:
        validate_config(dataset_config(model, tmp_path / "data.csv", **changes))
    assert message in caught.value.problems[key]


@given(
    st.lists(
        st.builds(Keys, st.text("abc", min_size=1, max_size=3), st.sampled_from(["", "x", "y", "z"])),
        min_size=2,
        max_size=60,
    ),
    st.integers(0, 10),
    st.integers(0, 100),
)
def test_no_prompt_and_no_group_is_on_both_sides(keys, from_second_file, seed):
    second = range(max(1, len(keys) - from_second_file), len(keys))
    splits = split_rows(keys, second, 0.3, seed)
    assert splits == split_rows(keys, second, 0.3, seed)
    for part in ("prompt", "group"):
        sides = [{getattr(keys[row], part) for row in rows} - {""} for rows in splits.values()]
        assert sum(map(len, sides)) == len(set.union(*sides))
    assert len({keys[row].prompt for row in splits["test"]}) == len(splits["test"])
    assert not second or {keys[row].prompt for row in splits["test"]} == {keys[row].prompt for row in second}


def sides_of(env):
    return {env.examples[row].row["question"]: name for name, rows in env.splits.items() for row in rows}


def test_a_row_keeps_its_side_as_the_file_grows_is_reordered_or_is_asked_in_other_words(model, tmp_path):
    before = sides_of(task_of(dataset_config(model, write_questions(tmp_path / "small.csv", 200))).env)
    header, *lines = write_questions(tmp_path / "large.csv", 12_000).read_text().splitlines()
    (tmp_path / "large.csv").write_text("\n".join([header, *reversed(lines)]))
    wording = {"env__prompt_template": "Tell me: {question}", "env__system_prompt": "Be brief."}
    after = sides_of(task_of(dataset_config(model, tmp_path / "large.csv", **wording)).env)
    assert len(before) == 200 and before.items() <= after.items()
    shares = {name: list(after.values()).count(name) / 12_000 for name in ("validation", "test")}
    assert shares == pytest.approx({"validation": 0.05, "test": 0.2}, abs=0.01)


@given(st.integers(10, 60), st.integers(0, 100))
def test_a_small_table_has_rows_to_train_on_and_to_test(size, seed):
    splits = split_rows([Keys(str(row), "") for row in range(size)], range(0), 0.2, seed)
    assert len(splits["test"]) >= 2 and splits["train"] and sum(map(len, splits.values())) == size


def test_twins_differ_in_marks_and_never_in_numbers_or_signs():
    twins = ["What's 3.5 + 1, then?", "what’s 3.5+1 then", " WHAT'S 3.5 + 1 , then ?!", '"What\'s 3.5 + 1, then."']
    assert len(set(map(twin_key, twins))) == 1
    others = ["3.5 + 1", "35 + 1", "3:5 + 1", "3.5 - 1", "-3.5 + 1", ".35 + 1", "?", "!"]
    assert len(set(map(twin_key, others))) == len(others)


def test_twins_stay_on_one_side_and_are_tested_once(model, tmp_path):
    rows = [{"question": f"Where is lake {n}{mark}", "answer": n} for n in range(60) for mark in ("?", "", " ?", ".")]
    env = task_of(dataset_config(model, write_rows(tmp_path / "lakes.jsonl", rows))).env
    lakes = {name: [env.examples[row].answer for row in rows] for name, rows in env.splits.items()}
    assert sorted([*set(lakes["train"]), *lakes["validation"], *lakes["test"]]) == list(range(60))


def test_answers_that_a_layer_cannot_score_are_named_before_the_run(model, tmp_path, store):
    rows = [{"question": f"Sum {n}?", "answer": "Ask Ann" if n in (7, 1200) else n} for n in range(1, 1301)]
    path, maths = write_rows(tmp_path / "sums.jsonl", rows), {"math_answer": 1.0}
    with pytest.raises(ConfigError, match=r"rewards\.math_answer: cannot score 1 of 1,000 .* row 7: .*Ask Ann"):
        store.create(dataset_config(model, path, maths))
    late = train_here(store, dataset_config(model, write_rows(tmp_path / "late.jsonl", rows[7:]), maths))
    assert "row 1193: " in late.status().failure.cause and not late.metrics()


def test_unusable_answers_can_be_skipped_unless_they_are_all(model, tmp_path, store):
    rows = [{"question": f"Sum {n}?", "answer": answer} for n, answer in enumerate(["Ask Ann", 4])]
    skipping = {"layers": {"math_answer": 1.0}, "layers__skip_unusable_answers": True, "env__test_fraction": 0}
    run = train_here(store, dataset_config(model, write_rows(tmp_path / "sums.jsonl", rows), **skipping))
    assert [step["rewards/math_answer/missing"] for step in run.metrics()] == [4] * 4
    with pytest.raises(ConfigError, match="cannot score 1 of 1 "):
        store.create(dataset_config(model, write_rows(tmp_path / "none.jsonl", rows[:1]), **skipping))


def test_a_layer_that_could_never_pay_is_refused(model, tmp_path):
    (tmp_path / "blank.csv").write_text("question,answer\nWhy?,\n")
    with pytest.raises(ConfigError, match="The column answer is empty"):
        validate_config(dataset_config(model, tmp_path / "blank.csv", env__answer_column="answer"))
    lengths = {"layers.length.target": 4, "layers.length.minimum": 8}
    with pytest.raises(ConfigError, match=r"layers\.length"):
        validate_config(dataset_config(model, tmp_path / "blank.csv", {"length": 1.0}, **lengths))


def test_a_role_that_the_template_drops_is_refused_before_the_run(tmp_path):
    name = save_model(tmp_path / "base")
    make_tokenizer(TEMPLATE.replace("in messages", "in messages if message.role != 'narrator'")).save_pretrained(name)
    rows = [{"messages": [{"role": "user", "content": f"Go on, {n}."}]} for n in range(30)]
    rows[20]["messages"].insert(0, {"role": "narrator", "content": "Night falls."})
    with pytest.raises(InputError, match="Night falls"):
        task_of(dataset_config(name, write_rows(tmp_path / "tales.jsonl", rows)))


@pytest.mark.parametrize(
    ("layer", "columns"),
    [
        ("exact_match", {"answer": ["Oslo", "Christiania"]}),
        ("math_answer", {"answer": [0.5, "1/2"]}),
        ("multiple_choice", {"choices": ["ash", "elm"], "answer": 1}),
        ("json_match", {"answer": ["ash", "elm"]}),
        ("json_match", {"tools": TOOLS, "answer": [{"look_up": {"word": ["ash", "Ash"], "page": ["", 1]}}]}),
        ("json_match", {"tools": TOOLS, "answer": []}),
    ],
)
def test_the_oracle_earns_full_credit(layer, columns, model, tmp_path):
    path = write_rows(tmp_path / "data.jsonl", [{"question": f"Which, {n}?", **columns} for n in range(12)])
    held_out = held_out_of(dataset_config(model, path, {layer: 1.0}, eval__episodes=2))
    assert held_out.scripted_trial("oracle").totals == [1, 1]


def test_functions_get_the_tasks_answer_and_a_class_labels_number(model, tmp_path, store):
    data = Dataset.from_dict({"text": ["Lovely", "Awful"], "answer": ["long", "story"], "label": [1, 0]})
    data.cast_column("label", ClassLabel(names=["bad", "good"])).to_parquet(tmp_path / "moods.parquet")
    (tmp_path / "r.py").write_text(
        "def agrees(completions, answer, label, **_):\n    return [float(a == ['bad', 'good'][n]) for a, n in zip(answer, label)]\n"
    )
    layers = {f"{tmp_path}/r.py:agrees": 1.0}
    run = train_here(store, dataset_config(model, tmp_path / "moods.parquet", layers, env__answer_column="label"))
    assert [step["reward"] for step in run.metrics()] == [1] * 4


@pytest.mark.parametrize(
    ("prefill", "opening"),
    [
        ("It is", ""),
        ("Let me see.\n<think>", "<think>"),
        ("<think>Hm.</think> <answer>", "<answer>"),
        ('Here [sic]: {"to": {"city": "', '{"to": {"city": "'),
        ("So:\n```json\n{", "```json\n{"),
        ("It is \\boxed{", "\\boxed{"),
    ],
)
def test_what_a_prefill_leaves_open_begins_the_reply_and_is_not_taught_again(prefill, opening, model, tmp_path):
    rows = [{"question": "Where?", "demonstration": f"{prefill} Oslo"}]
    task = task_of(
        dataset_config(model, write_rows(tmp_path / "data.jsonl", rows), {"length": 1.0}, env__prefill=prefill)
    )
    policy = load_base(model, "cpu", "fp32")
    (group,) = collect(task, [Problem(0)], model_actor.model_actor(policy, Decoding(3)), seed=0)
    response, encoder = group.rollouts[0].turns[0].response, policy.encoder
    assert encoder.decode_prompt(response.prompt_ids).endswith(f"assistant\n{prefill}")
    assert response.reply.text == opening + encoder.decode_reply(response.completion_ids).text
    taught = encoder.encode_reply(task.env.examples[0].demonstration, opening)
    assert encoder.decode_reply(taught).text == " Oslo"


def test_an_instruction_beside_a_table_is_not_dropped_unasked(model, tmp_path):
    document = {"task_prefix": "Give the opposite of this word.", "examples": [{"input": "hot", "target": "cold"}]}
    path = write_rows(tmp_path / "task.json", [document])
    with pytest.raises(ConfigError, match="task_prefix may be part"):
        previewed(model, path)
    assert "this word.\n\nhot" in previewed(model, path, env__context_columns="task_prefix").prompt


def test_answers_in_a_file_beside_the_questions_are_joined_and_kept(model, tmp_path, store):
    (tmp_path / "possible_answer").mkdir()
    path = write_rows(tmp_path / "calls.json", [{"id": n, "question": f"Ring {n}."} for n in range(4)])
    write_rows(tmp_path / "possible_answer" / "calls.json", [{"id": n, "ground_truth": n * 2} for n in (3, 2, 1, 0)])
    run = store.create(dataset_config(model, path))
    shutil.rmtree(tmp_path / "possible_answer")
    assert [each.answer for each in task_of(run.config).env.examples] == [0, 2, 4, 6]


def test_held_out_rows_come_from_a_second_file_or_by_group(model, tmp_path):
    data = write_questions(tmp_path / "data.csv")
    (tmp_path / "test.csv").write_text("ANSWER;QUESTION\n1;what is 0  and ONE?\n9;Something new\n")
    task = task_of(dataset_config(model, data, env__test_path=str(tmp_path / "test.csv")))
    assert task.notes[0].endswith(" 2 for the test.") and "1 repeating" in task.notes[1]
    assert task.env.train_size + task.env.held_out_size("validation") == 39
    env = task_of(dataset_config(model, data, env__group_column="Topic")).env
    topics = [{env.examples[row].row["topic"] for row in rows} for rows in env.splits.values()]
    assert all(topics) and sum(map(len, topics)) == 8


def test_empty_and_over_long_prompts_are_left_out_and_counted_and_none_is_cut(model, tmp_path, store):
    rows = [
        {"prompt": text, "answer": "1"} for text in ("", None, "work " * 30, "sleep " * 2000, "a", "b", "work " * 9)
    ]
    path = write_rows(tmp_path / "data.jsonl", rows)
    run = train_here(store, dataset_config(model, path, env__max_prompt_length=35, env__test_fraction=0))
    assert "2 empty, 2 over the prompt length" in run.status().notes[1]
    trained_on = {group["prompt"] for step, _ in read_records(run.rollouts_log) for group in step["groups"]}
    assert trained_on == {"a", "b", ("work " * 9).strip()}
    by_context = task_of(dataset_config(model, path, env__max_prompt_length=100_000, env__test_fraction=0))
    assert "1 over the prompt length" in by_context.notes[1]


def test_tools_and_template_arguments_apply_in_every_feature(tmp_path, store, monkeypatch):
    name = save_model(tmp_path / "base")
    preamble = "{{ tools[0].function.name }} {{ enable_thinking }} {{ mood }}|"
    make_tokenizer(preamble + TEMPLATE.replace("{{ bos_token }}", "")).save_pretrained(name)
    seen = {}

    def spy(module, function):
        real = getattr(module, function)

        def spying(policy, prompts, *rest, **options):
            seen.setdefault(module, set()).update(policy.encoder.tokenizer.decode(ids).split("|")[0] for ids in prompts)
            return real(policy, prompts, *rest, **options)

        monkeypatch.setattr(module, function, spying)

    spy(gradients, "completion_logprobs"), spy(model_actor, "sample"), spy(sampler, "sample")
    options = {"env__tools": TOOLS, "env__thinking": "off", "env__chat_template_kwargs": {"mood": "calm"}}
    config = dataset_config(
        name,
        write_questions(tmp_path / "data.csv"),
        env__demonstration_column="answer",
        warm_start__steps=1,
        eval__episodes=4,
        **options,
    )
    run = train_here(store, config)
    assert stored_evaluation(run)
    trained = choose(run, "trained")
    handle(ChatRequest(trained, [{"role": "user", "content": "Hi"}], Decoding(2), 0), False, lambda _: None)
    handle(PlayRequest(run.config, 0, (), trained, 1), False, lambda _: None)
    assert list(seen.values()) == [{"<s>look_up False calm"}] * 3


def test_a_run_keeps_its_own_data_and_code_and_publishes_neither(model, tmp_path, store):
    mine = tmp_path / "mine"
    mine.mkdir()
    write_questions(mine / "data.csv")
    (mine / "helper.py").write_text("def size(text):\n    return len(text)\n")
    (mine / "rewards.py").write_text(
        "import helper\ndef size(completions, **_):\n    return [*map(helper.size, completions)]\n"
    )
    (mine / "run.toml").write_text(
        f"model = '{model}'\nprecision = 'fp32'\n[env]\nname = 'dataset'\npath = 'data.csv'\n"
        "[rewards]\nexact_match = 1\n'rewards.py:size' = 0.1\n[sampling]\nmax_completion_length = 4\n[train]\nmax_steps = 4\n"
    )
    config = load_config(str(mine / "run.toml"))
    straight, stopped = train_here(store, config), train_here(store, config, stopping_at("grpo", 2))
    shutil.rmtree(mine)
    resume_here(store.get(stopped.id))
    assert_same_run(straight, stopped)
    assert stopped.metrics()[0]["rewards/size/mean"] > 0
    assert stored_evaluation(stopped).settings.episodes == 7
    assert list(stored_evaluation(stopped).policies) == ["base", "start", "trained", "constant", "random", "oracle"]

    export_run(stopped, tmp_path / "export", "me/adapter")
    published = b"".join(file.read_bytes() for file in (tmp_path / "export").iterdir())
    assert b"rewards.py:size" in published and str(tmp_path).encode() not in published and b"What is" not in published


def test_a_hub_dataset_trains_at_the_revision_that_its_run_began_with(model, hub, store):
    card = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: train.jsonl}
  - {split: test, path: test.jsonl}
---
"""
    files = {
        f"{split}.jsonl": "".join(
            json.dumps({"question": f"{split} {n}", "answer": "1"}) + "\n" for n in range(9)
        ).encode()
        for split in ("train", "test")
    }
    hub.repos["org/sums"] = Repo(False, files | {"README.md": card.encode()})
    options = {"env__config": "main", "env__test_split": "test"}
    assert previewed(model, "org/sums", **options).table[1] == ["train 0", "1"]
    run = train_here(store, dataset_config(model, "org/sums", **options))
    assert (run.status().state, run.config.env.revision) == ("finished", hub.repos["org/sums"].sha)
    assert "9 for the test" in run.status().notes[0]
    hub.repos["org/unanswered"] = Repo(False, {"train.jsonl": b'{"question": "Why?"}\n'})
    assert "answer column" in train_here(store, dataset_config(model, "org/unanswered")).status().failure.cause
    with pytest.raises(ConfigError, match="neither a file nor a Hub dataset"):
        store.create(dataset_config(model, "org/misspelt"))
