"""The tabs' part of `command_time`: from a click in Chromium until the answer shows."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import psutil
from playwright.sync_api import Page, expect

from benchmarks.cases import Case, Costs, browsing, cost_of, lengthen

PATIENCE_MILLISECONDS = 600_000
IDLE_SECONDS = 10
Action = tuple[str, Callable[[], object]]


def tab_costs(case: Case) -> Costs:
    with ExitStack() as stack:
        started: list[Any] = []
        cost = cost_of(lambda: started.extend(stack.enter_context(browsing.serving())), server=os.getpid())
        yield "serve, until it listens", cost | {"browser CPU": 0}
        url, server, _ = started
        earlier = set(psutil.Process().children())
        page = stack.enter_context(browsing.chromium()).new_page(viewport={"width": 1280, "height": 900})
        (driver,) = set(psutil.Process().children()) - earlier  # Playwright's, with Chromium under it
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        for name, action in _actions(case, page, url):
            yield name, cost_of(action, server=server.pid, browser=driver.pid)


def _actions(case: Case, page: Page, url: str) -> Iterator[Action]:
    """In order. What happens between two of them is not timed."""
    go_to, press = partial(browsing.go_to, page), partial(browsing.press, page)
    steps, data = case.size.steps, case.dataset().with_name("rows.csv")

    def until(place: str, text: str, act: Callable[..., object], *arguments: object) -> Callable[[], None]:
        def action() -> None:
            act(*arguments)
            expect(page.locator(place).first).to_contain_text(re.compile(text), timeout=PATIENCE_MILLISECONDS)

        return action

    def open_page() -> None:
        page.goto(url)
        expect(page.locator("#run input")).to_have_value(case.run.id, timeout=PATIENCE_MILLISECONDS)

    def until_step(step: int, act: Callable[..., object], *arguments: object) -> Callable[[], None]:
        def action() -> None:
            act(*arguments)
            page.wait_for_function(f"document.querySelector('[data-key=reward] > div')?.data?.[0].x.at(-1) == {step}")

        return action

    def add_a_step() -> None:
        lengthen(case.run, steps + 1)
        with case.run.editing_status() as status:
            status.progress.done = steps + 1

    yield "First page", open_page
    yield "Monitor: curves", until_step(steps, go_to, "Monitor")
    yield "Monitor: a new step (polled)", until_step(steps + 1, add_a_step)
    yield "Monitor: a step's rollouts", until("#groups", "Step 50:", page.get_by_label("Step", exact=True).fill, "50")
    yield f"Monitor: idle for {IDLE_SECONDS} s", partial(time.sleep, IDLE_SECONDS)
    yield "Runs: list and overlay", until("#overlay", "Training reward", go_to, "Runs")
    yield f"Runs: idle for {IDLE_SECONDS} s", partial(time.sleep, IDLE_SECONDS)

    go_to("Chat")
    expect(page.get_by_role("combobox", name="Right model")).to_have_value("trained")
    for number, name in enumerate(["Chat: first replies, loading torch", "Chat: next replies"]):
        page.get_by_label("Message").fill("Hello")
        yield name, until(f"#chat-right .assistant >> nth={number} >> .text", ".", press, "Send to both")
        time.sleep(1)  # for the other pane
    yield "Play: open", until("#play-right", "after 0 steps", go_to, "Play")
    yield "Play: to the end", until("#play-right", "Final return", press, "Play to the end")
    go_to("Evaluate")
    expect(page.get_by_role("combobox", name="Policy")).to_have_value("trained")
    yield "Evaluate", until("#evaluation", "held-out", press, "Evaluate")
    download = partial(browsing.download, page, partial(press, "Download the report (HTML)"))
    yield "Evaluate: the report", download
    until("#publish-summary", case.run.id, go_to, "Publish")()
    yield "Publish: push", until("#publish-outcome", "Pushed to", press, "Push to the Hub")

    go_to("Train")
    upload = page.locator("#bring-data input[type=file]")
    yield "Train: upload", until("#lines", "rows.csv", upload.set_input_files, data)
    settings = {"model": case.run.config.model, "train.max_steps": 1, "warm_start.steps": 0}
    yield "Train: plan and preview", until("#preview", "The model gets exactly", browsing.fill_in, page, settings)
    browsing.unfold(page, "Reward bench")
    page.get_by_label("Completions to try").fill("1\n2")
    yield "Train: reward bench", until("#bench", "This row’s answer", press, "Score these")
    yield "Train: check", until("#preflight", "Projected time", press, "Check first: will it learn?")
    yield "Train: start", until("#status .state", "queued|running", press, "Start training")
