"""The Train tab's own script, in Chromium: typing, searching, dropping, reloading and losing the server."""

import re

from playwright.sync_api import expect

from tests.support.browser import field, fill_in, open_page, press, serving, settle, unfold
from tests.support.runs import wait_until

CODE = "def brevity(completions, **kwargs):\n    return [1] * len(completions)"
HOSTILE = "<img src onerror=hacked=1> ${7} {{a}}"
DROP = """(zone, name) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File(["one,two\\n1,\\n2,\\n"], name));
  zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_a_draft_is_searched_typed_in_and_kept_through_a_reload_and_a_restart(browser, store):
    with serving() as (url, *_):
        page = open_page(browser, url, viewport={"width": 390, "height": 800})
        expect(page.locator(".demo b")).to_have_text([re.compile(r"About \d+–\d+ min|Not timed")] * 5)
        page.locator("#demo-cern").click()
        unfold(page, "Advanced")
        page.get_by_label("Search the settings").fill("entropy bonus keeps")
        expect(page.locator(".group .field:visible > label")).to_have_text(["Entropy bonus"])
        page.get_by_label("Search the settings").fill("no such thing")
        expect(page.locator("#no-setting")).to_be_visible()

        # An answer that arrives while the next field is being typed in leaves that field alone.
        page.get_by_role("button", name="Change length").click()
        page.locator("#inline-warm_start-steps input").fill("7")
        page.keyboard.press("Tab")
        page.keyboard.type("1234", delay=100)
        page.keyboard.press("Enter")
        expect(page.locator("#line-length")).to_contain_text("7 supervised steps, then 1,234 GRPO steps")

        page.get_by_role("button", name="Change reward").click()
        fill_in(page, {"stages.1.name": HOSTILE})
        page.get_by_label("Your own reward functions").fill(CODE)  # and never left
        wait_until(lambda: "brevity" in (store.home / "drafts" / "form.json").read_text())
        page.reload()
        expect(page.locator("#line-reward")).to_contain_text("brevity × 1")
        expect(page.locator("#line-length")).to_contain_text(HOSTILE)
        assert page.evaluate("[window.hacked, document.documentElement.scrollWidth - innerWidth]") == [None, 0]

        page.route("**/component_server/", lambda route: route.abort())
        page.get_by_label("Time budget").first.fill("5")
        page.keyboard.press("Enter")
        expect(page.locator("#train.offline")).to_be_attached()
        page.unroute("**/component_server/")
        expect(page.locator("#time")).to_contain_text("Up to 5 min")

    with serving() as (url, *_):
        page = open_page(browser, url)
        expect(field(page, "code").locator("textarea")).to_have_value(CODE)
        press(page, "← Choose another task")
        page.locator("#bring-data .drop").evaluate(DROP, "unclear.csv")
        expect(page.locator("#refusal")).to_contain_text("column")
        expect(page.locator("#preview th")).to_have_text(["one", "two"])
        press(page, "one")
        expect(page.locator("#changes")).to_contain_text("Prompt column: one")
        press(page, "Bring back your last draft: CERN")
        settle(page)
        press(page, "Start training")
        expect(page.locator("#status")).to_be_visible()
        (run,) = store.runs()
        assert (run.config.train.max_steps, run.config.train.max_minutes) == (1234, 5)
        assert "brevity" in run.config.weights and run.status().name == "CERN on SmolLM2-135M"
