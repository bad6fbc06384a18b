"""Predict in Chromium."""

import io

import openpyxl
from playwright.sync_api import expect

from tests.support.browser import download, go_to, open_page, pick, press, serving


def test_answer_a_table_and_download_it(browser, run, tmp_path):
    (tmp_path / "wrong.csv").write_text("id,words\n1,Plan\n")
    (tmp_path / "days.csv").write_text("id,prompt\n007,<b>Plan</b> my day\n008,\n")
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Predict")
        page.locator("#predict-table input[type=file]").set_input_files(tmp_path / "wrong.csv")
        expect(page.locator("#predict-table .file-preview")).to_contain_text("wrong")
        press(page, "Add completions")
        expect(page.locator("#predicting")).to_contain_text("wrong.csv needs a column called prompt")

        page.locator("#predict-table").get_by_role("button", name="Clear").click()
        page.locator("#predict-table input[type=file]").set_input_files(tmp_path / "days.csv")
        expect(page.locator("#predict-table .file-preview")).to_contain_text("days")
        pick(page, "Save as", ".xlsx")
        press(page, "Add completions")
        expect(page.locator("#predicting")).to_contain_text("Row 2: no completion, as the prompt is empty")
        expect(page.locator("#predictions")).to_contain_text("<b>Plan</b> my day")
        name, content = download(page, page.locator("#predicted a").click)
    header, first, second = openpyxl.load_workbook(io.BytesIO(content)).active.values
    assert (name, header) == ("days-predictions.xlsx", ("id", "prompt", "completion"))
    assert first[0] == "007" and first[2] and second[0] == "008"
