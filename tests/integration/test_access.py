"""Loopback and the password, and what an upload or a model can make the app do."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import httpx
import psutil
import pytest

from grpo_lab.core.errors import InputError
from grpo_lab.core.images import Image
from grpo_lab.envs.dataset.tables import SUFFIXES
from grpo_lab.models.encoding import load_encoder
from grpo_lab.models.loading import load_base
from grpo_lab_ui.web.access import GUESSES_PER_MINUTE, LAUNCH_ROUTE, protect
from grpo_lab_ui.web.visitors import requests
from tests.support.browser import serving
from tests.support.page_client import PageClient
from tests.support.tiny import dataset_config, task_of

pytestmark = pytest.mark.slow


def test_on_loopback_only_the_apps_own_page_and_links_to_it_get_through(store):
    with serving() as (url, *_), httpx.Client(base_url=url, timeout=60) as client:
        elsewhere = {"Sec-Fetch-Site": "cross-site"}
        assert client.get("/", headers=elsewhere | {"Sec-Fetch-Dest": "document"}).status_code == 200
        for kind in ("iframe", "script", "image"):
            assert client.get("/", headers=elsewhere | {"Sec-Fetch-Dest": kind}).status_code == 403
        assert client.get("/visit/").status_code == 404

        for name in ("../../escaped.csv", "..\\..\\escaped.csv", str(store.home / "escaped.csv")):
            (path,) = client.post("/gradio_api/upload", files={"files": (name, b"a,b")}).json()
            assert re.fullmatch("[0-9a-f]{64}", Path(path).resolve().parent.name)  # in a folder of its own
        (store.home / "private.txt").write_text("not served")
        assert client.get(f"/gradio_api/file={store.home / 'private.txt'}").status_code == 403


def test_the_password_closes_every_route_stays_out_of_child_processes_and_has_few_guesses(run, monkeypatch):
    monkeypatch.setenv("GRPO_LAB_PASSWORD", password := "correct horse")
    with serving("--host", "127.0.0.2") as (url, server, printed), httpx.Client(base_url=url, timeout=60) as client:
        assert password not in printed
        signed_in = httpx.post(f"{url}login", data={"username": "owner", "password": password}, timeout=60)
        owner = PageClient(url, {"Cookie": "; ".join(f"{name}={value}" for name, value in signed_in.cookies.items())})
        reached = {
            path
            for path, methods in owner.http.get("openapi.json").json()["paths"].items()
            for method in methods
            if client.request(method, re.sub(r"{\w+}", "x", path)).status_code != 401
        }
        assert reached == {"/", "/login", LAUNCH_ROUTE}
        assert owner.http.get("config", headers={"Origin": "https://example.com"}).status_code == 401

        owner.fire("Try an environment prompt", "click", {"Run": run.id})
        children = psutil.Process(server.pid).children()
        assert children and not any("GRPO_LAB_PASSWORD" in child.environ() for child in children)

        guesses = [
            client.post("/login", data={"username": "owner", "password": "x"}) for _ in range(GUESSES_PER_MINUTE)
        ]
        assert (guesses[0].status_code, guesses[-1].status_code) == (400, 429)


def test_a_share_link_from_loopback_gets_a_new_password_each_time(store, capsys):
    logins = [protect(None, store, "127.0.0.1", share=True)["auth"] for _ in range(2)]
    printed = capsys.readouterr().out
    assert logins[0] != logins[1] and all(len(password) >= 16 and password in printed for _, password in logins)


def test_a_rate_limit_holds_for_each_and_for_all_until_a_minute_has_passed(monkeypatch):
    limit = requests.RateLimit(2, in_all=3)
    assert [limit.take(caller) for caller in "aaabc"] == [True, True, False, True, False]
    monkeypatch.setattr(requests, "WINDOW_SECONDS", 0)
    assert limit.take("a")


@pytest.mark.parametrize("model_type", ["llama", "of-its-own"])
def test_a_models_own_code_is_never_run(model, tmp_path, monkeypatch, model_type):
    folder, trace = Path(shutil.copytree(model, tmp_path / "model")), tmp_path / "it-ran"
    (folder / "own.py").write_text(f"open({str(trace)!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B", "AutoTokenizer": ["own.C", None]}
    for name, changes in (("config.json", {"model_type": model_type}), ("tokenizer_config.json", {})):
        settings = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(settings | changes | {"auto_map": classes}))
    monkeypatch.setattr("builtins.input", lambda _: "y")  # unless told no, transformers asks
    if model_type == "llama":
        assert type(load_base(str(folder), "cpu").model).__name__ == "LlamaForCausalLM"
    else:
        for load in (load_encoder, load_base):
            with pytest.raises((ValueError, InputError), match="code"):
                load(str(folder))
    assert not trace.exists()


class MakesAFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_no_upload_is_unpickled_whatever_its_name(model, tmp_path):
    content = pickle.dumps(MakesAFolder(trace := tmp_path / "unpickled"))
    for suffix in (*SUFFIXES, ".pkl", ".npy", ".pt"):
        (file := tmp_path / f"rows{suffix}").write_bytes(content)
        with pytest.raises(InputError):
            task_of(dataset_config(model, file))
    with pytest.raises(InputError):
        Image(content).pixels()
    assert not trace.exists()
    pickle.loads(content)
    assert trace.exists()
