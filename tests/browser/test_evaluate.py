"""Evaluate in Chromium: what it shows belongs to the selected run, as that run is now."""

import shutil
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import download, go_to, open_page, pick, press, serving
from tests.support.tiny import dataset_config, train_here


def test_results_and_errors_stay_with_their_run_and_its_base(browser, run, model, store, tmp_path):
    base = Path(shutil.copytree(model, tmp_path / "base"))
    rows = "".join(f"Mail {n}.,{'<i>spam</i>' if n % 3 else 'ham'}\n" for n in range(100))
    (tmp_path / "mail.csv").write_text(f"question,answer\n{rows}")
    mail = train_here(store, dataset_config(str(base), tmp_path / "mail.csv", train__max_steps=1, eval__episodes=12))
    with serving() as (url, *_):
        page = open_page(browser, url)
        shown, status = page.locator("#evaluation"), page.locator("#evaluating")
        go_to(page, "Evaluate")
        pick(page, "Run", mail.label())
        expect(shown).to_contain_text("0% right on 12 held-out rows")
        expect(shown.get_by_role("img", name="Confusion matrix")).to_contain_text("<i>spam</i>")

        pick(page, "Look closer, against", "oracle")
        expect(page.locator("#closer")).to_contain_text("Largest regressions against oracle")
        _, report = download(page, lambda: press(page, "Download the report (HTML)"))
        assert b"Largest regressions against oracle" in report

        pick(page, "Policy", "start")
        page.locator("#evaluate-eval-episodes input").fill("1")
        press(page, "Evaluate")
        expect(status).to_contain_text("at least 2 problems")
        pick(page, "Run", run.label())
        expect(shown).to_contain_text("Mean reward of")
        expect(status).not_to_contain_text("at least 2 problems")
        expect(page.get_by_role("combobox", name="Policy", exact=True)).to_have_value("trained")

        with (base / "config.json").open("a") as file:
            file.write("\n")
        pick(page, "Run", mail.label())
        expect(shown).to_contain_text("out of date")
        expect(shown).not_to_contain_text("held-out rows")

        shutil.copytree(run.weights_at(4), run.checkpoint_folder("grpo") / "5")
        pick(page, "Run", run.label())
        expect(shown).to_contain_text("It is not the verdict on the run as it is now.")
