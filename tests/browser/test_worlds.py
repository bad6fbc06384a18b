"""Editing stages, playing by form, chess and pictures, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.browser import choose_preset, field, fill_in, go_to, open_page, pick, press, serving
from tests.support.tiny import tiny_config, train_here
from tests.support.tiny_vision import picture, save_vision_model


def test_stages_are_edited_in_the_form_and_marked_on_the_charts(browser, model, store):
    with serving() as (url, *_):
        page = open_page(browser, url)
        choose_preset(page, "lifestack-cpu")
        for number, total in enumerate(["15", "5", "6"], start=1):
            fill_in(page, {f"stages.{number}.steps": number})
            expect(field(page, "train.max_steps").locator("input")).to_have_value(total)
        fill_in(page, {"model": model, "warm_start.steps": 0, "eval.episodes": 2, "sampling.max_completion_length": 2})
        press(page, "Start training")
        expect(page.locator("#status .state")).to_have_text("finished")
        marks = page.locator("#charts [data-key=reward] .shape-label-text")
        expect(marks).to_have_text(["routes, level 2", "events, level 2", "episodes, level 2"])
        assert [line["stage"] for line in store.runs()[0].metrics()] == [1, 2, 2, 3, 3, 3]


def test_a_person_plays_cern_without_typing(browser, model, store):
    store.create(tiny_config(model, env__name="cern")).stop()
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Play")
        expect(page.locator("#play-right")).to_contain_text("Scripted: heuristic")
        pick(page, "Left player", "you")
        pick(page, "Your move (left)", "set beam")
        pick(page, "energy", "8")
        expect(page.get_by_label("Your reply (left)")).to_have_value('{"action": "set_beam", "energy": 8}')
        press(page, "Play it")
        expect(page.locator("#play-left .prompt")).to_contain_text("Done: set_beam 8")
        expect(page.get_by_label("Your reply (left)")).to_have_value("")
        pick(page, "Your move (left)", "collect (needs set trigger)")
        expect(page.get_by_label("Your reply (left)")).to_have_value('{"action": "collect", "luminosity": 100}')
        press(page, "Play to the end")
        expect(page.locator("#play-right")).to_contain_text("Final return")
        expect(page.locator("#play-right svg circle")).to_have_count(60)


def test_a_person_plays_chess_against_the_other_side(browser, model, store, stockfish):
    store.create(tiny_config(model, env__name="rookworld", env__depth=2)).stop()
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Play")
        expect(page.locator("#play-right")).to_contain_text("Scripted: heuristic")
        pick(page, "Left player", "you")
        expect(page.locator("#play-left")).to_contain_text("You")
        page.get_by_label("Play each other").check()
        expect(page.locator("#play-left .prompt")).to_contain_text("RNBQKBNR w KQkq - 0 1")
        for number, move in enumerate(("e4", "Nf3"), start=2):
            pick(page, "Your move (left)", move)
            expect(page.get_by_label("Your reply (left)")).not_to_have_value("")
            press(page, "Play it")
            expect(page.locator("#play-right tbody tr")).to_have_count(number - 1)
            expect(page.get_by_label("Your reply (left)")).to_have_value("")
        expect(page.locator("#play-left tbody")).to_contain_text("Nf3")
        expect(page.locator("#play-left .prompt")).to_contain_text("RNBQKB1R w")


def test_pictures_show_in_the_rollouts_and_can_be_sent_in_chat(browser, store, tmp_path):
    train_here(store, tiny_config(save_vision_model(tmp_path / "seeing", "idefics3"), env__name="fs-grpo"))
    (tmp_path / "mine.png").write_bytes(picture(0).data)
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Monitor")
        expect(page.locator("#groups img")).to_have_count(2)
        expect(page.locator("#charts")).to_contain_text("Share of each format")
        go_to(page, "Chat")
        expect(page.get_by_role("combobox", name="Right model")).to_have_value("trained")
        page.locator("#picture input[type=file]").set_input_files(tmp_path / "mine.png")
        expect(page.locator("#picture img")).to_be_visible()
        page.get_by_label("Message").fill("What is this?")
        press(page, "Send to both")
        for pane in ("#chat-left", "#chat-right"):
            expect(page.locator(f"{pane} .user img")).to_be_visible()
            expect(page.locator(f"{pane} .text")).to_be_attached()
        press(page, "Try an environment prompt")
        expect(page.get_by_label("Message")).to_have_value(re.compile("<image>[A-Z].*\\?$"))
