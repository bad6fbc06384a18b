"""The whole app in Chromium."""

import os
import re
from io import BytesIO
from zipfile import ZipFile

import httpx
import psutil
from playwright.sync_api import expect

from grpo_lab.core.files import append_record
from grpo_lab.runs.reporter import Reporter
from tests.support.browser import download, field, fill_in, go_to, open_page, pick, press, serving, unfold
from tests.support.runs import wait_until
from tests.support.stand_in_hub import TOKEN, Repo
from tests.support.tiny import tiny_config

HOSTILE = "<answer>4</answer> <img src=x onerror='window.hacked=1'> **a** ${7*7} {{value}}"
NOISY_WORKER = "import sys\nif 'grpo_lab.training.worker' in sys.orig_argv:\n    print('x' * 2**20)\n"


def plotted_steps(page):
    return page.evaluate("document.querySelector('[data-key=reward] > div')?.data?.[0].x ?? []")


def test_train_monitor_chat_play(browser, rhythm_model, store, hub):
    with serving() as (url, server, _):
        listening = [each.laddr.ip for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        page = open_page(browser, url)

        page.locator("#demo-rhythm").click()
        fill_in(page, {"model": rhythm_model, "train.max_steps": 100_000, "warm_start.steps": 3, "eval.episodes": 10})
        fill_in(page, {"train.beta": 0.04, "train.max_idle_steps": 0, "sampling.num_generations": 1})
        press(page, "Start training")
        expect(page.locator("#refusal")).to_contain_text(re.compile(r"Not started\s+Samples a prompt: .* equal to 2"))
        expect(field(page, "sampling.num_generations").get_by_text("greater than or equal to 2")).to_be_visible()
        assert not store.runs()
        fill_in(page, {"sampling.num_generations": 4})
        press(page, "Start training")

        expect(page.locator("#status")).to_contain_text(re.compile(r"GRPO: .* left .* s a step .* GB memory"))
        expect(page.locator("#groups")).to_contain_text("Lately:")
        expect(page.locator("#charts figure")).to_have_count(12)
        expect(page.locator("#charts figcaption").first).to_have_text("Total reward")
        (run,) = store.runs()
        wait_until(run.checkpoints)

        go_to(page, "Chat")
        expect(page.get_by_role("combobox", name="Right model")).to_have_value("trained")
        page.get_by_label("Message").fill(HOSTILE)
        press(page, "Send to both")
        for pane, author in (("#chat-left", "no adapter"), ("#chat-right", "Trained: GRPO step")):
            expect(page.locator(f"{pane} .text")).not_to_be_empty()
            expect(page.locator(f"{pane} .assistant")).to_contain_text(author)
            expect(page.locator(f"{pane} .user")).to_have_text(HOSTILE)
        assert run.status().state == "running" and page.evaluate("window.hacked") is None

        go_to(page, "Monitor")
        press(page, "Stop")
        expect(page.locator("#status .state")).to_have_text("stopped")
        stopped_at = run.latest_checkpoint()[0]
        press(page, "Resume")
        wait_until(lambda: len(run.metrics()) > stopped_at)
        press(page, "Stop")
        expect(page.locator("#status .state")).to_have_text("stopped")
        assert [record["step"] for record in run.metrics()] == list(range(1, run.latest_checkpoint()[0] + 1))

        go_to(page, "Play")
        expect(page.locator("#play-right")).to_contain_text("Trained: GRPO step")
        pick(page, "Left player", "you")
        expect(page.get_by_role("combobox", name="Your move (left)")).to_be_visible()
        page.get_by_label("Your reply (left)").fill("3 7 5 Focused work")
        press(page, "Step")
        expect(page.locator("#play-left tbody")).to_contain_text("375 work")
        expect(page.locator("#play-right")).to_contain_text("after 1 step")
        expect(page.locator("#play-left svg")).to_contain_text("truth hidden")
        page.get_by_label("Reveal hidden state").check()
        expect(page.locator("#play-left svg")).to_contain_text("● truth")
        expect(page.locator("#play-left")).to_contain_text("after 1 step")
        pick(page, "Left player", "heuristic")
        expect(page.locator("#play-left")).to_contain_text("after 0 steps")
        press(page, "Play to the end")
        for pane in ("#play-left", "#play-right"):
            expect(page.locator(pane)).to_contain_text(re.compile(r"Final return .* after 28 steps"))


def test_publish_asks_before_it_replaces_and_downloads_a_merged_model(browser, run, hub):
    with serving() as (url, *_):
        page = open_page(browser, url)
        go_to(page, "Publish")
        expect(page.locator("#publish-summary")).to_contain_text(run.id)
        page.get_by_label("Hugging Face token").fill(TOKEN)
        repo = hub.repos[f"tester/grpo-{run.id}"] = Repo(True, {"README.md": b"Mine"})
        press(page, "Push to the Hub")
        expect(page.locator("#publish-outcome")).to_contain_text("holds something else")
        assert not repo.commits
        press(page, f"Replace what grpo-{run.id} holds")
        expect(page.locator("#publish-outcome a")).to_have_attribute("href", f"{hub.url}/tester/grpo-{run.id}")
        assert "adapter_model.safetensors" in repo.files
        assert TOKEN not in page.evaluate("JSON.stringify(localStorage)")
        page.get_by_label("Merged model").check()
        _, content = download(page, lambda: press(page, "Download as a zip"))
        assert f"grpo-{run.id}-merged/model.safetensors" in ZipFile(BytesIO(content)).namelist()


def test_a_run_outlives_its_browser_however_much_it_prints(browser, model, store, hub, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NOISY_WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving() as (url, *_):
        page = open_page(browser, url)
        fill_in(page, {"model": "org/misspelt"})
        press(page, "Start training")
        expect(page.locator("#status .note.bad")).to_contain_text("Check the spelling")

        go_to(page, "Train")
        fill_in(page, {"model": model, "train.max_steps": 5, "warm_start.steps": 0, "eval.episodes": 10})
        press(page, "Start training")
        wait_until(lambda: len(store.runs()) == 2)
        page.close()
        (run,) = store.queue()
        wait_until(lambda: run.status().state == "finished")
        assert run.worker_log.stat().st_size > 2**20

        page = open_page(browser, url)
        go_to(page, "Monitor")
        expect(page.locator("#verdict")).to_contain_text("on 10 held-out problems")
        expect(page.locator("[data-key=reward] .point")).to_have_count(5 + 2)  # validated at each end

        (failed,) = set(store.runs()) - {run}
        go_to(page, "Runs")
        page.locator("#runs-table tr", has_text=failed.id).click()
        expect(page).to_have_url(re.compile(failed.id))
        go_to(page, "Monitor")
        expect(page).to_have_url(re.compile("tab=Monitor"))
        page.reload()
        expect(page.locator("#status .note.bad")).to_contain_text("Check the spelling")


def test_live_charts_keep_zoom_and_hidden_traces_in_a_page_that_stays_flat(browser, model, store):
    run = store.create(tiny_config(model))
    layers = {f"rewards/{name}/mean": 0.5 for name in run.config.rewards}
    logged = 0

    def log(count):
        """As a worker would. 600 more steps leave the thinned curve the same number of points."""
        nonlocal logged
        for step in range(logged + 1, logged + count + 1):
            append_record(run.metrics_log(), {"step": step, "reward": step % 7, "rollouts_offset": 0, **layers})
        logged += count
        Reporter(run).report("grpo", logged, 100_000)

    def refresh():
        log(600)
        wait_until(lambda: plotted_steps(page)[-1:] == [logged])
        return page.evaluate(
            """[document.querySelectorAll('*').length, document.styleSheets.length,
                [...document.querySelectorAll('style')].reduce((n, each) => n + each.sheet.cssRules.length, 0)]"""
        )

    with run.worker_lock():
        with run.editing_status() as status:
            status.state = "running"
        with serving() as (url, *_):
            page = open_page(browser, url)
            refresh()
            plot = page.locator("[data-key=weighted] > div")
            plot.locator(".legendtoggle").first.click()
            wait_until(lambda: plot.evaluate("plot => plot.data[1].visible") == "legendonly")
            box = plot.locator(".nsewdrag").bounding_box()
            page.mouse.move(box["x"] + 40, box["y"] + 20)
            page.mouse.down()
            page.mouse.move(box["x"] + 140, box["y"] + 90, steps=5)
            page.mouse.up()
            page.mouse.move(0, 0)
            zoom = plot.evaluate("plot => plot.layout.xaxis.range")
            assert 1 < zoom[0] < zoom[1] < 500

            first, *_, last = [refresh() for _ in range(6)]
            assert plot.evaluate("plot => [plot.layout.xaxis.range, plot.data[1].visible]") == [
                zoom,
                "legendonly",
            ]
            assert last[1:] == first[1:] and last[0] < first[0] + 30  # axis ticks come and go


def test_another_sites_page_is_refused(store):
    with serving() as (url, *_), httpx.Client(base_url=url) as client:
        assert client.get("/config", headers={"Origin": url.rstrip("/")}).status_code == 200
        for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "rebound.example.com"}):
            assert client.post("/gradio_api/queue/join", json={}, headers=headers).status_code == 403


def test_another_address_needs_the_printed_password(store):
    with serving("--host", "127.0.0.2") as (url, _, printed), httpx.Client(base_url=url) as client:
        assert client.get("/config").status_code == 401
        client.post("/login", data={"username": "owner", "password": printed.split()[-1]})
        assert client.get("/config").status_code == 200


EDITOR_CODE = "import os\ndef brevity(completions, **kwargs): return [-len(each) / 10 for each in completions]"


def test_upload_a_csv_pick_a_layer_write_another_try_both_and_train(browser, model, store, tmp_path):
    rows = "".join(f"What is {number} and one?;{number + 1:03}\r\n" for number in range(40))
    (tmp_path / "sums.csv").write_bytes(f"\ufeffMy sums;\r\n;\r\nQuestion;Answer\r\n{rows}".encode())
    with serving() as (url, *_):
        page = open_page(browser, url)
        page.locator("#bring-data input[type=file]").set_input_files(tmp_path / "sums.csv")
        expect(page.locator("#line-task")).to_contain_text("From Question to Answer")
        page.get_by_role("button", name="Change model").click()
        page.locator("#inline-model input").fill(model)
        fill_in(page, {"train.max_steps": 3, "warm_start.steps": 0, "sampling.max_completion_length": 8})
        page.get_by_role("button", name="Change reward").click()
        page.get_by_role("checkbox", name="exact_match").check()
        page.get_by_role("checkbox", name="math_answer").uncheck()
        fill_in(page, {"code": EDITOR_CODE, "rewards.brevity": 2})
        expect(page.locator("#line-reward .chip")).to_have_text(["exact_match × 1", "brevity × 2"])

        unfold(page, "Preview", "Reward bench")
        exact = page.locator("#preview .exact")
        expect(exact).to_contain_text(re.compile(r"<s>user\sWhat is \d+ and one\?<\|end\|>"))
        expect(page.locator("#preview")).to_contain_text("31 to train on")
        expect(field(page, "env.answer_column").locator("input")).to_have_attribute("placeholder", "Guessed: Answer")
        asked = int(re.search(r"What is (\d+)", exact.inner_text())[1])
        page.get_by_label("Completions to try").fill(f"{asked + 1:03}\n{asked + 1}")
        press(page, "Score these")
        expect(page.locator("#bench tbody tr").first.locator("b")).to_have_text(["+1.00", "-0.60", "0.40"])
        press(page, "Sample from the model and score")
        expect(page.locator("#bench tbody tr")).to_have_count(8)

        press(page, "Start training")
        expect(page.locator("#verdict")).to_contain_text("7 held-out")
        expect(page.locator("#groups")).to_contain_text("brevity")
        (run,) = store.runs()
        assert run.config.weights == {"exact_match": 1.0, "brevity": 2.0} and len(run.metrics()) == 3

        go_to(page, "Play")
        expect(page.locator("#play-right")).to_contain_text("Trained")
        pick(page, "Left player", "oracle")
        expect(page.locator("#play-left")).to_contain_text("Scripted: oracle")
        press(page, "Step")
        expect(page.locator("#play-left")).to_contain_text("Final return 0.40")
