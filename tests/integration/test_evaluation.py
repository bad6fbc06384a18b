"""Comparing policies, looking inside the result, and the report."""

import csv
import json
import re
import shutil

import pytest
from scipy.stats import ttest_rel

from grpo_lab.config.loading import to_toml
from grpo_lab.core.errors import InputError
from grpo_lab.evaluation import evaluate
from grpo_lab.evaluation.breakdown import largest_changes, slice_table
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.stored import Rows, read_rows, stored_evaluation
from grpo_lab.evaluation.trials import Attempt, Case, Trial
from tests.support.stand_in_hub import Repo
from tests.support.tiny import dataset_config, train_here, write_questions

HOSTILE = "=1+1 <script>alert(1)</script>"


@pytest.fixture
def compare(cli):
    return lambda run, *arguments: json.loads(cli("eval", run.id, "--json", *arguments))


def against(*names):
    return [part for name in names for part in ("--against", name)]


def test_any_policies_meet_the_same_problems_with_the_same_luck(run, store, hub, compare):
    twin = shutil.copytree(run.folder, store.folder / "twin").name
    hub.repos["org/lora"] = Repo(False, {file.name: file.read_bytes() for file in run.final_adapter.iterdir()})
    result = compare(run, *against("heuristic", "2", twin, f"{twin}:start", "adapter:org/lora"))
    assert list(result["trained_vs"]) == ["2", twin, "twin:start", "adapter:org/lora", "constant", "heuristic"]
    for same in (twin, "adapter:org/lora"):
        assert result["tallies"][same] == {"wins": 0, "ties": 20, "losses": 0}
    assert result["trained_vs"]["twin:start"] == stored_evaluation(run).trained_vs["start"].model_dump()
    assert re.search(r"“trained” is worse than “heuristic” .* the best constant reply .*\.$", result["verdict"])
    assert compare(run, "--set", "eval.seed=1")["policies"]["trained"] != result["policies"]["trained"]


def test_a_trial_is_run_once_whatever_it_is_compared_with(run, compare, monkeypatch):
    monkeypatch.delattr(HeldOut, "raw_trial")
    result = compare(run, "--judge", "oracle", *against("base"))
    assert "“oracle” is better than “base”" in result["verdict"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (against("heurstic"), "Did you mean heuristic?"),
        (against("3"), "no checkpoint '3'"),
        (against("trained"), "compared with itself"),
        (against("adapter:./nowhere"), "no folder"),
        (["--also", "quikstart"], "Did you mean quickstart?"),
        (["--by", "slots"], "Did you mean slot?"),
        (["--set", "eval.success_layer=nothing"], "no such layer"),
    ],
)
def test_a_bad_comparison_says_why(arguments, message, run, cli):
    assert message in cli("eval", run.id, *arguments, code=2)


def test_success_and_pass_at_k_count_problems(model, store, tmp_path, compare):
    (tmp_path / "coin.py").write_text(
        "def coin(completion_ids, completions, **_): return [ids[0] % 2 for ids in completion_ids]"
    )
    run = train_here(
        store, dataset_config(model, write_questions(tmp_path / "sums.csv"), {f"{tmp_path / 'coin.py'}:coin": 1})
    )
    result = compare(
        run, "--set", "eval.episodes=50", "--set", "eval.samples=6", "--by", "topic", "--set", "eval.success_layer=coin"
    )
    trained = result["policies"]["trained"]
    assert list(trained["pass_at"]) == ["1", "2", "4", "6"]
    assert trained["pass_at"]["1"] == pytest.approx(trained["mean"]) and trained["mean"] < trained["pass_at"]["6"] <= 1
    assert sum(result["tallies"]["start"].values()) == 7 == sum(int(row[1]) for row in result["slices"]["topic"][1:])


def test_rows_that_another_run_trained_on_are_left_out(model, store, tmp_path, compare, cli):
    path, settings = write_questions(tmp_path / "sums.csv", 200), {"train__max_steps": 1, "env__test_fraction": 0.4}
    ours = train_here(store, dataset_config(model, path, **settings))
    theirs = train_here(store, dataset_config(model, path, **settings, env__split_seed=1, env__system_prompt="Add."))
    everything = ["--set", "eval.episodes=500"]
    assert compare(ours, *everything)["settings"]["episodes"] == 81
    result = compare(ours, *everything, *against(theirs.id))
    assert 25 < result["left_out"] == 81 - result["settings"]["episodes"] < 55
    assert compare(ours, *everything, "--set", "env.split_seed=1")["left_out"] > 25


def test_other_tasks_are_evaluated_with_the_same_models(run, model, tmp_path, compare):
    (tmp_path / "sums.toml").write_text(to_toml(dataset_config(model, write_questions(tmp_path / "sums.csv"))))
    arguments = ["--also", tmp_path / "sums.toml", "--set", "eval.greedy=true"]
    other = compare(run, *arguments)["other_tasks"]["sums.toml"]
    assert list(other["policies"]) == ["base", "start", "trained", "constant"]
    assert (other["success_layer"], other["settings"]["episodes"], other["settings"]["greedy"]) == (
        "exact_match",
        7,
        True,
    )
    write_questions(tmp_path / "sums.csv", 60)  # a stored result must not outlive its data
    assert compare(run, *arguments)["other_tasks"]["sums.toml"]["settings"]["episodes"] > 7


def rows_of(cells, gains):
    def trial(totals):
        attempts = [[Attempt(replies=[""], finished=True, layers={}, total=total)] for total in totals]
        return Trial(attempts=attempts, figures={})

    cases = [Case(prompt="", answer=None, columns={"size": str(cell)}) for cell in cells]
    return Rows(cases, {"new": trial(gains), "old": trial([0] * len(cases))})


def test_numbers_slice_into_quartiles_and_rare_texts_go_together():
    table = slice_table(rows_of([*range(1, 41), ""], range(41)), "size", "new", "old")
    assert [row[:3] for row in table[1:]] == [
        ["1 to 10", "10", "4.500"],
        ["11 to 20", "10", "14.500"],
        ["21 to 30", "10", "24.500"],
        ["31 to 40", "10", "34.500"],
        ["(empty)", "1", "40.000"],
    ]
    table = slice_table(rows_of(["a"] * 5 + [f"b{n}" for n in range(20)], [1] * 25), "size", "new", "old")
    assert (table[1][:2], table[-1][:2]) == (["a", "5"], ["(all others)", "9"])
    with pytest.raises(InputError, match="Did you mean size"):
        slice_table(rows_of("ab", [1, 2]), "sise", "new", "old")


def test_the_largest_gains_and_regressions():
    changes = largest_changes(rows_of("abcde", [1, -3, 0, 5, 2]), "new", "old", 2)
    assert list(changes.values()) == [[(3, 5), (4, 2)], [(1, -3)]]


def test_the_report_is_offline_and_its_rows_give_its_interval(run, cli, tmp_path, monkeypatch):
    monkeypatch.delattr(evaluate, "evaluate")
    cli("report", run.id, tmp_path / "out")
    page, evaluation = (tmp_path / "out" / "report.html").read_text(), stored_evaluation(run)
    assert evaluation.headline() in page and "Largest gains" in page and "By slot" in page and "Lately:" in page
    assert all(source.startswith("data:image/png") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.count("<img") == len(list((tmp_path / "out" / "charts").glob("*.png"))) > 8
    assert str(tmp_path.parent) not in page
    with (tmp_path / "out" / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    totals = ([float(row["total"]) for row in rows if row["policy"] == name] for name in ("trained", "random"))
    gain = evaluation.trained_vs["random"]
    assert ttest_rel(*totals).confidence_interval() == pytest.approx((gain.low, gain.high))


def test_text_in_a_report_stays_text(model, store, cli, tmp_path):
    (tmp_path / "bad.csv").write_text("question,answer\n" + "".join(f"{HOSTILE} {n},@SUM({n})\n" for n in range(20)))
    run = train_here(store, dataset_config(model, tmp_path / "bad.csv", train__max_steps=1, eval__episodes=4))
    run.rename(HOSTILE)
    cli("report", run.id, tmp_path / "out", *against("oracle"), "--by", "question")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page and page.count("&lt;script&gt;") > 4
    with (tmp_path / "out" / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert any(cell.startswith(f"'{HOSTILE}") for cell in cells) and not any(cell[:1] in "=@" for cell in cells if cell)


def test_a_result_that_was_stored_without_rows_still_opens(run, cli, tmp_path):
    file = run.folder / "evaluations" / "4.json"
    first_fields = (
        "step",
        "settings",
        "policies",
        "trained_vs",
        "start_vs_base",
        "trained_vs_start_by_layer",
        "prompt_use",
    )
    whole = stored_evaluation(run)
    file.write_text(json.dumps({name: json.loads(file.read_text())[name] for name in first_fields}))
    shutil.rmtree(file.parent / "rows")
    assert stored_evaluation(run).verdict() == whole.verdict() and read_rows(run, stored_evaluation(run)) is None
    cli("report", run.id, tmp_path / "out")
    assert stored_evaluation(run) == whole
