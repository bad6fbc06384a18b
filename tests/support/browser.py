"""The real server in its own process, and Chromium pointed at it."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
PATIENCE_MS = 180_000
expect.set_options(timeout=PATIENCE_MS)
# TEST_LAG_MS=1000 holds each call to a handler back by up to that long, which brings out races between handlers.
LAG = """const send = window.fetch;
window.fetch = async (address, options) => {
  if (String(address).includes("queue/join")) await new Promise((go) => setTimeout(go, Math.random() * %s));
  return send(address, options);
};"""
OPEN_PAGES = []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*arguments):
    """Yields the URL, the process, and what it printed before it was up."""
    port = free_port()
    command = [sys.executable, "-m", "grpo_lab_ui.cli.main", "serve", "--port", str(port), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            printed = ""
            while "GRPO Lab is at" not in (line := server.stdout.readline()):
                assert line, "the server ended"
                printed += line
            yield line.split()[-1], server, printed
        finally:
            for page in OPEN_PAGES:  # one that has lost its server keeps a core busy
                if f":{port}/" in page.url:
                    page.close()
            server.terminate()
            server.communicate()


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)
        OPEN_PAGES.clear()


def keep_offline(page, allowed_prefix):
    # A function in place of the pattern would hold up every request while a test sleeps.
    page.route(re.compile(f"^(?!{re.escape(allowed_prefix)})"), lambda route: route.abort())


def open_page(browser, url, **options):
    page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
    OPEN_PAGES.append(page)
    keep_offline(page, url)
    page.set_default_timeout(PATIENCE_MS)
    page.add_init_script(LAG % os.environ.get("TEST_LAG_MS", 0))
    page.goto(url)
    expect(page.get_by_role("heading", name="GRPO Lab")).to_be_visible()
    return page


def go_to(page, tab):
    page.get_by_role("tab", name=tab, exact=True).click()


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def field(page, key):
    return page.locator(f"#field-{key.replace('.', '-')}")


def settle(page):
    """Waits until the Train tab shows the answer to all that it was told."""
    expect(page.locator("#train:not([data-waiting]) > div")).to_be_attached()


def choose_preset(page, name):
    settle(page)
    if page.locator("#draft").count():
        press(page, "← Choose another task")
    page.get_by_role("combobox", name="Preset").select_option(name)
    expect(page.locator("#origin")).to_contain_text(f"Preset {name}.")


def fill_in(page, values):
    """Fields of the Train tab, by key. On its first page, the quickstart is chosen first."""
    for key, value in values.items():
        _open_advanced(page)
        for group in page.locator(".group:not([open])", has=field(page, key)).all():
            group.locator("summary").click()
        control = field(page, key).locator("input[type=text], textarea")
        control.fill(str(value))
        control.blur()
    settle(page)


def unfold(page, *titles):
    for title in titles:
        if page.get_by_role("tab", name="Train", selected=True).count():
            _open_advanced(page)
            for summary in page.locator("#train details:not([open]) > summary", has_text=title).all():
                summary.click()
        else:
            page.get_by_role("button", name=title).click()


def _open_advanced(page):
    settle(page)
    if page.locator("#ways").count():
        choose_preset(page, "quickstart")
    if page.locator("#advanced:not([open])").count():
        page.locator("#advanced > summary").click()


def pick(page, label, option):
    page.get_by_role("combobox", name=label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def pick_several(page, label, *options):
    box = page.get_by_role("combobox", name=label, exact=True)
    for option in options:
        box.click()
        page.get_by_role("option", name=option, exact=True).click()
    box.blur()


def download(page, click):
    """The name and the bytes of the file that `click` makes the browser save."""
    with page.expect_download() as saving:
        click()
    return saving.value.suggested_filename, saving.value.path().read_bytes()
