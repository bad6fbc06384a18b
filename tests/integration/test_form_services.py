"""The Train tab with a plan, the Hub, a judge and an OpenEnv server: stand-ins that also refuse, fail and hang."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work
from tests.support.form_client import open_form
from tests.support.openenv_server import games_server
from tests.support.runs import wait_until
from tests.support.stand_in_hub import Repo
from tests.support.tiny import dataset_config, tiny_config, train_here, write_questions

pytestmark = pytest.mark.slow
SHORT = {"train.max_steps": 1, "warm_start.steps": 0, "sampling.max_completion_length": 4, "eval.episodes": 0}


@pytest.fixture
def page(store):
    with open_form(store) as client:
        yield client


def trained(page):
    (run,) = page.start()
    work(Reporter(run))
    return run


class Service(BaseHTTPRequestHandler):
    """Its path's first part says how it behaves. `grades` is a judge that gives 7 of 10."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        behaviour = self.path.split("/")[1]
        if behaviour == "hangs":
            self.server.closing.wait()
            return
        body = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Score: 7"}}]}).encode()
        with suppress(ConnectionError):
            self.send_response({"grades": 200, "refuses": 401, "fails": 500}[behaviour])
            for name, value in {"Content-Type": "application/json", "Retry-After-Ms": 1}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.closing.set()
        server.shutdown()


def test_start_waits_for_the_look_and_starts_the_plan_that_is_shown(page, model, tmp_path):
    lines = (f"Message {number} about {pet}s,{pet}\n" for number, pet in enumerate(["cat", "dog"] * 40))
    (tmp_path / "pets.csv").write_text("text,label\n" + "".join(lines))
    page.act("bring", "data", str(tmp_path / "pets.csv"), is_upload=True)
    page.fill_in({"model": model, "train.max_minutes": 2})
    page.act("start").act("cancel_start")
    (run,) = page.start()
    config = run.config
    assert page.form.store.runs() == [run] and run.status().name == "pets.csv on tiny-llama"
    assert "Projected from a short look" in page.text("time") and "exact_match × 1" in page.text("line-reward")
    assert f"Up to {config.sampling.max_completion_length} tokens" in page.text("line-replies")
    assert page.value("warm_start.steps") == str(config.warm_start.steps) != "0"
    assert (config.model, config.train.max_minutes) == (model, 2)
    assert page.text("changes").count("×") == 2  # what the planner chose is not the person's

    page.act("tick", "rewards.length", True).fill_in({"env.system_prompt": ""})
    assert "exact_match × 1 length × 1" in page.text("line-reward")
    page.act("set", "env.path", str(write_questions(tmp_path / "sums.csv")), is_upload=True)
    wait_until(lambda: "math_answer × 1" in page.act("poll").text("line-reward"))
    assert "length" not in page.text("line-reward") and page.value("model") == model
    page.act("preset", value="quickstart")  # which ends the look


def test_a_hub_dataset(page, model, hub, tmp_path):
    files = {"train.csv": write_questions(tmp_path / "sums.csv").read_bytes()}
    hub.repos.update({"org/sums": Repo(False, files), "org/private": Repo(True, files)})
    page.act("bring", "data", "org/private").fill_in({"model": model} | SHORT)
    assert not page.start() and "If it is private" in page.text("refusal")

    hub.failing = "org/sums"
    try:
        assert not page.fill_in({"env.path": "org/sums"}).start()
        assert "Data: org/sums" in page.text("refusal")
    finally:
        hub.failing = None

    with hub.lock:  # the Hub now answers nothing, and the form still does
        page.act("retry").act("start")
        assert "Waiting for the plan" in page.text("start") and not page.text("refusal")
        assert "Start training" in page.act("cancel_start").text("start")
    run = trained(page)
    assert (run.status().state, run.config.env.revision) == ("finished", hub.repos["org/sums"].sha)
    assert page.form.store.runs() == [run] and "What is 0 and one?" in page.wait().text("preview")


def test_a_hub_adapter(page, store, model, hub):
    first = train_here(store, tiny_config(model, train__max_steps=1))
    files = {file.name: file.read_bytes() for file in first.final_adapter.iterdir()}
    for name in ("lora", "private", "down"):
        hub.repos[f"org/{name}"] = Repo(name == "private", files)
    page.act("clone", first.id)

    def checked(adapter):
        return page.fill_in({"adapter": adapter}).act("check").wait().text("preflight")

    assert "will not show it to you (404 for /api/models/org/private" in checked("org/private")
    hub.failing = "org/down"
    try:
        assert "The Hub cannot be reached" in checked("org/down")
    finally:
        hub.failing = None

    with hub.lock:
        page.fill_in({"adapter": "org/lora"}).act("check")
        assert "Checking" in page.text("preflight") and not page.act("stop_check").text("preflight")
    assert "From the adapter org/lora" in page.text("line-model")
    run = trained(page)
    assert run.status().state == "finished" and run.config.adapter == "org/lora"


def test_the_rubric_judge(page, store, model, service, tmp_path):
    page.act("clone", store.create(dataset_config(model, write_questions(tmp_path / "sums.csv"))).id)
    page.act("tick", "rewards.exact_match", False).act("tick", "rewards.rubric", True)
    assert "needs a value" in page.text("refusal")
    page.fill_in({"layers.rubric.criteria": "Be right.", "layers.rubric.model": "judge", "bench_text": "a\nb"})

    def bench(behaviour):
        return page.fill_in({"layers.rubric.url": f"{service}/{behaviour}"}).act("bench", "typed").wait().text("bench")

    assert "gave an error: Error code: 401" in bench("refuses")
    assert "gave an error: Error code: 500" in bench("fails")
    page.fill_in({"layers.timeout": 1})
    assert "timed out after 1 s. Look for an endless loop, or raise “Time limit (s)”" in bench("hangs")
    page.act("reset", "layers.timeout")
    assert "0.70" in bench("grades")
    assert trained(page.fill_in(SHORT)).metrics()[0]["rewards/rubric/mean"] == pytest.approx(0.7)


def test_an_openenv_server(page, store, model, service):
    pytest.importorskip("openenv")
    stored = store.create(tiny_config(model, env__name="openenv", env__url=f"{service}/fails", env__timeout=1))
    page.act("clone", stored.id).act("preview")
    for behaviour, expected in {"fails": "500", "refuses": "401", "hangs": "timed out"}.items():
        assert expected in page.fill_in({"env.url": f"{service}/{behaviour}"}).wait().text("preview")

    with games_server() as url:
        page.act("bring", "environment", f"{url}/many").fill_in({"model": model, "env.max_turns": 2} | SHORT)
        run = trained(page)
        assert run.status().state == "finished" and "reward × 1 action_valid × 0.5" in page.text("line-reward")
