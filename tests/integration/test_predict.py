"""`grpo-lab predict`: a table in, and the same rows out with a completion."""

import csv
import datetime
import json
import shutil
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import grpo_lab
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import append_record
from grpo_lab.envs.dataset.tables import SUFFIXES, read_file
from grpo_lab.evaluation.stored import read_rows
from grpo_lab.inference.prediction import answering
from grpo_lab.inference.prediction.job import Job
from grpo_lab.inference.prediction.prompts import prompt_reader
from grpo_lab.models.sampler import _batches
from grpo_lab.runs.store import RunStore
from tests.integration.test_run_format import frozen, thaw  # noqa: F401 (fixtures)
from tests.support.runs import copied_into
from tests.support.tiny import dataset_config, task_of, train_here

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"a": {"type": "int"}}}}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(path):
    return list(read_file(path, ["question"]))


def questions(count):
    return [{"question": f"What is {number * 37} and one?", "topic": f"t{number % 3}"} for number in range(count)]


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predicting")
    rows = [row | {"answer": "A", "choices": [f"one {row['topic']}", "two"]} for row in questions(60)]
    (folder / "size.py").write_text("def size(completions, **_): return [len(str(each)) for each in completions]")
    config = dataset_config(
        model,
        write_lines(folder / "train.jsonl", rows),
        {f"{folder / 'size.py'}:size": 1.0},
        env__prompt_template="{topic}: {question}",
        env__system_prompt="Add up.",
        env__prefill="<answer>",
        train__max_steps=2,
        train__save_steps=1,
        eval__episodes=0,
    )
    run = train_here(RunStore(folder / "home"), config)
    assert run.status().state == "finished", run.status()
    return run


@pytest.fixture
def run(trained, store):
    return copied_into(store, trained)


@pytest.fixture
def source(tmp_path):
    rows = [row | {"choices": [f"one {row['topic']}", "two"]} for row in questions(60)]
    return write_lines(tmp_path / "in.jsonl", rows)


def test_the_completions_are_the_greedy_replies_of_evaluate(run, source, tmp_path, cli):
    # Training had no such columns, so their names must not get them into the prompt.
    rows = [row | {"system": "Be rude.", "tools": [TOOL], "answer": "no option"} for row in rows_of(source)]
    printed = cli("predict", run.id, write_lines(source, rows), tmp_path / "out.jsonl")
    written = rows_of(tmp_path / "out.jsonl")
    assert [row | {"completion": 0} for row in written] == [row | {"completion": 0} for row in rows]
    assert "Answered 60 of 60 rows. Trained: GRPO step 2" in printed

    evaluation = grpo_lab.evaluate(run, {"eval.greedy": True, "eval.episodes": 20}, against="base")
    held_out = read_rows(run, evaluation)
    completions = {row["question"]: row["completion"] for row in written}
    replies = [samples[0].replies[0] for samples in held_out.trials["trained"].attempts]
    assert [completions[case.columns["question"]] for case in held_out.cases] == replies
    assert len(set(replies)) > 2 and all(reply.startswith("<answer>") for reply in replies)


def test_the_default_is_the_recommended_checkpoint(run, source, tmp_path):
    for step, reward in enumerate([0, 2, 1]):
        append_record(run.validation_log, {"step": step, "reward": reward})
    assert run.config.default_checkpoint == "trained"
    assert "step 1" in grpo_lab.predict(run, source, tmp_path / "a.csv").model
    assert "Base" in grpo_lab.predict(run, source, tmp_path / "b.csv", checkpoint="base").model


LAYOUTS = {
    "alpaca": lambda n: {"instruction": f"Add {n}", "input": "two" * (n % 2), "output": "3"},
    "chat": lambda n: {"messages": [{"role": "user", "content": f"Add {n}"}], "tools": [TOOL], "answer": "3"},
    "own system": lambda n: {"question": f"Add {n}", "system": f"Be {n}", "history": [["a", "b"]], "answer": "3"},
    "nested": lambda n: {"question": {"stem": f"Add {n}", "choices": ["a", "b"]}, "answer": "B"},
    "distractors": lambda n: {"question": f"Add {n}", "distractor1": "a", "distractor2": "b", "correct_answer": "c"},
    "image": lambda n: {"question": f"Count {n}", "image": "dot.png", "answer": "3"},
    "late system": lambda n: {"question": f"Add {n}", "answer": "3"} | ({"system": "Be"} if n > 1000 else {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prompts_are_those_of_training(layout, model, run, tmp_path, monkeypatch):
    Image.new("RGB", (2, 2)).save(tmp_path / "dot.png")
    rows = [LAYOUTS[layout](number) for number in range(1010 if layout == "late system" else 10)]
    config = dataset_config(model, write_lines(tmp_path / "train.jsonl", rows))
    monkeypatch.setattr("grpo_lab.rollouts.task.Task._fits", lambda *_: True)
    expected = [example.prompt for example in task_of(config).env.examples[-10:]]
    unanswered = [{name: cell for name, cell in row.items() if name not in ("answer", "output")} for row in rows[-10:]]
    table = Job(run, write_lines(tmp_path / "in.jsonl", unanswered)).table
    read = prompt_reader(config, table)
    assert [read(row).prompt for row in table.rows()] == expected


def test_a_run_of_format_1_keeps_its_own_prompts(frozen):  # noqa: F811
    examples = task_of(frozen.config).env.examples
    table = Job(frozen, Path(frozen.config.env.path)).table
    read = prompt_reader(frozen.config, table)
    assert [read(row).prompt for row in table.rows()] == [example.prompt for example in examples]


def test_a_run_on_an_environment_takes_a_column_of_prompts(finished_run, store, tmp_path):
    shutil.copytree(finished_run.folder, store.folder / finished_run.id)
    run = store.get(finished_run.id)
    env = task_of(run.config).env
    prompts = [env.replay(env.problem("test", number)).observe() for number in range(3)]
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": prompt[-1]["content"]} for prompt in prompts])
    table = Job(run, source).table
    assert [prompt_reader(run.config, table)(row).prompt for row in table.rows()] == prompts
    assert grpo_lab.predict(run, source, tmp_path / "out.csv").answered == 3


def test_rows_that_cannot_be_answered_are_kept_and_named(run, source, tmp_path, cli):
    rows = [row | {"Completion": "mine", "completion_1": "too"} for row in rows_of(source)[:5]]
    rows[1] |= {"question": "", "topic": None}
    rows[2] |= {"question": "long " * 2000}
    rows[3] |= {"choices": list(map(str, range(30)))}
    printed = cli("predict", run.id, write_lines(source, rows), tmp_path / "out.json")
    written = rows_of(tmp_path / "out.json")
    assert [row["completion"] is not None for row in written] == [True, False, False, False, True]
    assert all((row["completion_2"], row["completion_1"]) == ("mine", "too") for row in written)
    for words in ("Row 2: no completion, as the prompt is empty", "Row 3: no completion, as the prompt leaves no room"):
        assert words in printed
    assert "Row 4: no completion: it has 30 options" in printed and "Completion is kept as completion_2" in printed


def test_a_missing_column_is_named(run, tmp_path, cli):
    source = write_lines(tmp_path / "in.jsonl", [{"Question": "1?", "choices": ["a", "b"]}])
    assert "no column 'topic'" in cli("predict", run.id, source, tmp_path / "out.csv", code=2)
    assert not (tmp_path / "out.csv").exists()


def test_no_other_data_is_replaced_unasked(run, source, tmp_path, cli):
    target, before = tmp_path / "out.jsonl", source.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(source)
    for same in (source, tmp_path / "link.jsonl"):
        assert "the table itself" in cli("predict", run.id, source, same, "--overwrite", code=2)
    assert "End it in" in cli("predict", run.id, source, tmp_path / "out.txt", code=2)
    cli("predict", run.id, source, target)
    cli("predict", run.id, source, target)  # its own output
    target.write_text(edited := target.read_text().replace("t1", "checked"))
    assert "--overwrite" in cli("predict", run.id, source, target, code=2)
    assert target.read_text() == edited and source.read_bytes() == before
    cli("predict", run.id, source, target, "--overwrite")
    assert "checked" not in target.read_text()


def test_a_stop_or_a_kill_keeps_what_was_done(run, source, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(answering, "WINDOW_ROWS", 25)
    monkeypatch.setattr(answering, "MAX_ROWS", 10)
    cli("predict", run.id, source, tmp_path / "unbroken.csv")
    complete, asked = answering._complete, []

    def stopping(actor, batch):
        if len(asked) == 35 and not (tmp_path / "out.csv").exists():
            raise KeyboardInterrupt
        asked.extend(batch)
        return complete(actor, batch)

    monkeypatch.setattr(answering, "_complete", stopping)
    assert "Answered 35 of 60" in cli("predict", run.id, source, tmp_path / "out.csv", code=130)
    whole = rows_of(tmp_path / "unbroken.csv")
    assert rows_of(tmp_path / "out.csv") == [
        row if number in asked else row | {"completion": ""} for number, row in enumerate(whole)
    ]
    log = Job(run, source).log.file
    with log.open("a") as file:
        file.write('{"window": 25, "ro')  # as a kill leaves it
    cli("predict", run.id, source, tmp_path / "out.csv")
    assert sorted(asked) == list(range(60)) and rows_of(tmp_path / "out.csv") == whole and not log.exists()


TEXTS = ["=1+1", "@SUM(A1)", "-2+3", "007", "-5", "#N/A", "bell\x07 and\rreturn", "_x0041_", 'é "😀",\tb\nc']


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_gives_the_values_back(suffix, run, source, tmp_path):
    rows = [row | {"=note": text} for row, text in zip(rows_of(source), TEXTS, strict=False)]
    extra = '{"price": 1.50, "id": 12345678901234567890123, "done": true, '
    source.write_text("".join(extra + json.dumps(row)[1:] + "\n" for row in rows))
    target = tmp_path / f"out{suffix}"
    result = Job(run, source).write(target)
    written = rows_of(target)
    if "sv" in suffix:
        assert [row["'=note"] for row in written] == [f"'{text}" for text in TEXTS[:3]] + TEXTS[3:]
        assert "apostrophe: 4" in str(result)
    else:
        assert [row["=note"] for row in written] == TEXTS
    assert (float(written[0]["price"]), str(written[0]["id"])) == (1.5, "12345678901234567890123")
    assert written[0]["choices"] in (rows[0]["choices"], json.dumps(rows[0]["choices"]))
    if suffix == ".xlsx":
        sheet = openpyxl.load_workbook(target).active
        assert {cell.data_type for cell in sheet["G"]} == {"s"} and sheet["A2"].value == 1.5
    if suffix == ".csv":
        assert len(list(csv.reader(target.open(encoding="utf-8-sig", newline="")))) == len(rows) + 1


def test_parquet_keeps_its_types_and_a_sheet_refuses_what_it_would_cut(run, source, tmp_path):
    extras = {"at": datetime.datetime(2027, 1, 2, 3), "price": Decimal("1.50"), "completion": b"\0" * 30_000}
    table = pyarrow.Table.from_pylist([row | extras for row in rows_of(source)[:3]])
    parquet.write_table(table, tmp_path / "in.parquet")
    grpo_lab.predict(run, tmp_path / "in.parquet", tmp_path / "out.parquet")
    written = parquet.read_table(tmp_path / "out.parquet")
    assert written.drop_columns("completion") == table.rename_columns({"completion": "completion_1"})
    assert all(written["completion"].to_pylist())
    with pytest.raises(InputError, match="Row 1's completion is over a sheet's 32,767"):
        grpo_lab.predict(run, tmp_path / "in.parquet", tmp_path / "out.xlsx")


def test_one_long_prompt_does_not_pad_many_short_ones():
    prompts = [[number] * 10 for number in range(200)] + [[0] * 4000]
    assert list(_batches(prompts, 0, 8, 16_384)) == [list(range(200)), [200]]


def test_empty_rows_row_numbers_spaces_and_a_sheets_numbers_are_kept(run, tmp_path):
    (tmp_path / "one.csv").write_text('question\n"a "\n\n""\nb\n\n')
    (tmp_path / "numbered.csv").write_text(",question\n4,a\n\n9,b\n")
    expected = {"one": [["a "], [""], [""], ["b"]], "numbered": [["4", "a"], ["9", "b"]]}
    for name, rows in expected.items():
        Job(run, tmp_path / f"{name}.csv").write(tmp_path / "out.csv")
        assert [row[:-1] for row in csv.reader((tmp_path / "out.csv").open(newline=""))][1:] == rows

    rows = [("question", "price", "day", "paid"), (" a", 2.5, datetime.datetime(2027, 1, 2), True), (None,) * 4]
    rows.append(("007", 7, None, False))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.active["B2"].number_format = "0"
    book.save(tmp_path / "in.xlsx")
    Job(run, tmp_path / "in.xlsx").write(tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [row[:4] for row in sheet.values] == rows and sheet["B2"].number_format == "0"
