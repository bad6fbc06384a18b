"""Preflight, findings, rollouts, Evaluate and Runs in Chromium."""

import json
import re

from playwright.sync_api import expect

from grpo_lab.runs.sweeps import differing_settings
from tests.support.browser import download, field, fill_in, go_to, open_page, pick, pick_several, press, serving
from tests.support.tiny import dataset_config, train_here, write_questions

NAME = "<b>mine</b>"


def test_check_apply_a_remedy_and_queue_two_seeds(browser, model, store):
    with serving() as (url, *_):
        page = open_page(browser, url)
        fill_in(page, {"model": model, "train.max_steps": 2, "warm_start.steps": 0, "eval.episodes": 0})
        fill_in(page, {"sampling.max_completion_length": 2})
        press(page, "Check first: will it learn?")
        expect(page.locator("#preflight")).to_contain_text(re.compile("Replies are cut off.*Projected time"))
        assert not store.runs()
        press(page, "Apply those settings")
        expect(field(page, "sampling.max_completion_length").locator("input")).to_have_value("8")

        fill_in(page, {"warm_start.steps": 0, "seeds": "3, 4"})
        expect(page.locator("#line-runs")).to_contain_text("2 runs")
        press(page, "Start training")
        expect(page.locator("#runs-table .state.finished")).to_have_count(2)
        expect(page.locator("#differences tbody tr")).to_have_text(["Seed34"])
        expect(page.locator("#overlay [data-key=reward] .legendtext")).to_have_count(2)
        assert {run.config.sampling.max_completion_length for run in store.runs()} == {8}


def test_browse_rollouts_evaluate_and_download(browser, run, store):
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Monitor")
        expect(page.locator("#groups")).to_contain_text("Step 4: 2 of 2 groups")
        page.get_by_label("Step", exact=True).fill("2")
        expect(page.locator("#groups")).to_contain_text("Step 2: 2 of 2 groups")
        page.get_by_label("Containing").fill("no such words")
        expect(page.locator("#groups")).to_contain_text("0 of 2 groups")
        page.get_by_label("Containing").fill("")
        pick(page, "Score", "advantage")
        page.get_by_label("At least").fill("0")
        name, lines = download(page, lambda: press(page, "Export this step’s matches as JSONL"))
        exported = [json.loads(line) for line in lines.splitlines()]
        assert name == f"{run.id}-step-2.jsonl" and 0 < len(exported) < 8
        assert all(each["step"] == 2 and each["advantage"] >= 0 for each in exported)
        name, picture = download(page, page.locator("#charts [data-key=share] > button").click)
        assert name == "share.png" and picture.startswith(b"\x89PNG")

        go_to(page, "Evaluate")
        expect(page.locator("#evaluation")).to_contain_text("Mean reward of")
        pick_several(page, "Against", "oracle", "step 2")
        page.locator("#evaluate-eval-greedy input").check()
        page.locator("#evaluate-eval-episodes input").fill("12")
        press(page, "Evaluate")
        expect(page.locator("#evaluation")).to_contain_text(re.compile("worse than “oracle”.*12 held-out.*greedy"))
        pick(page, "Slice by", "slot")
        expect(page.locator("#closer")).to_contain_text(re.compile("By slot.*Largest regressions.*Lately:", re.DOTALL))
        name, report = download(page, lambda: press(page, "Download the report (HTML)"))
        assert name == f"{run.id}-report.html" and "worse than “oracle”" in report.decode()
        assert download(page, lambda: press(page, "Download the rows (CSV)"))[1].count(b"main,step 2,") == 12


def test_mend_a_run_by_cloning_it_then_rename_and_delete(browser, model, store, tmp_path):
    (tmp_path / "own.py").write_text(
        "def flat(completions, **_): return [1] * len(completions)\ndef unused(completions): 1"
    )
    layers = {f"{tmp_path / 'own.py'}:flat": 0.25, "exact_match": 2.0}
    run = train_here(store, dataset_config(model, write_questions(tmp_path / "sums.csv"), layers, train__max_steps=5))
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Monitor")
        expect(page.locator("#findings")).to_contain_text("Most groups teach nothing")
        press(page, "Clone this run with those settings")
        expect(page.locator("#origin")).to_contain_text(f"Clone of {run.id}")
        press(page, "Start training")
        expect(page.locator("#status")).to_be_visible()
        (clone,) = set(store.runs()) - {run}
        assert differing_settings([run.config, clone.config]) == {
            "warm_start.steps": [0, 200],
        }

        expect(page.locator("#status")).to_contain_text(re.compile("running|finished"))
        go_to(page, "Runs")
        page.locator("#runs-table tr", has_text=run.id).click()
        expect(page.locator("#runs-table .chosen")).to_have_text(run.id)
        page.get_by_label("Name of the selected run").fill(NAME)
        press(page, "Rename")
        expect(page.locator("#runs-table strong").last).to_have_text(NAME)
        page.locator("#run input").click()
        page.locator("#run input").blur()
        press(page, "Delete…")
        expect(page.locator("#runs-problem")).to_contain_text(f"Delete {NAME} · {run.id}")
        page.locator("#runs-table tr", has_text=clone.id).click()  # the question outlasts a redraw, and keeps its run
        expect(page.locator("#runs-table .chosen")).to_have_text(clone.id)
        press(page, "Delete it for good")
        expect(page.locator("#runs-table tbody tr")).to_have_count(1)
        assert store.runs() == [clone]

        expect(page.locator("#runs-table .state")).to_have_text("finished")
        (clone.folder / "config.toml").write_text("damaged")
        expect(page.locator("#runs-table")).to_contain_text("Mend it or delete the run")
