"""The named endpoints, through gradio_client, on a real server that asks for a password."""

import re
import zipfile
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError, AuthenticationError

from grpo_lab.config.loading import to_toml
from grpo_lab.envs.dataset.tables import read_file
from tests.support.browser import serving
from tests.support.paths import ROOT
from tests.support.runs import wait_until
from tests.support.stand_in_hub import TOKEN
from tests.support.tiny import tiny_config

MANUAL = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_program_does_everything_from_the_check_to_the_push(rhythm_model, store, hub, tmp_path, monkeypatch, capsys):
    for name, value in {"GRPO_LAB_PASSWORD": "open sesame", "HF_TOKEN": TOKEN, "GRADIO_ANALYTICS_ENABLED": "0"}.items():
        monkeypatch.setenv(name, value)
    (file := tmp_path / "tiny.toml").write_text(
        to_toml(tiny_config(rhythm_model, eval__episodes=4, train__eval_steps=0))
    )
    with serving("--host", "127.0.0.2") as (url, *_):
        with pytest.raises(AuthenticationError):
            Client(url, analytics_enabled=False)
        client = Client(url, auth=("owner", "open sesame"), analytics_enabled=False, download_files=tmp_path)

        def call(name, *arguments, **keywords):
            return client.predict(*arguments, api_name=f"/{name}", **keywords)

        described = client.view_api(print_info=False, return_format="dict")["named_endpoints"]
        assert set(described) == set(re.findall(r"`(/[a-z]+)`", MANUAL))
        assert "Rhythm" in call("presets")["quickstart"]
        config = call("upload", handle_file(file))
        assert call("check", config)["samples"] == 4
        for name, arguments, message in [
            ("start", [config, ["train.max_step=1"]], "max_steps"),
            ("start", [config, "seed=1"], "overrides: "),
            ("status", ["../elsewhere"], "no run"),
        ]:
            with pytest.raises(AppError, match=message):
                call(name, *arguments)

        # The manual's example, with this server and config. Its run is stopped and resumed on the way.
        example = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1].replace('"quickstart"', repr(config))
        starting, waiting = example.replace('Client("http://127.0.0.1:7860")', "client").split("while ")
        exec(starting, names := {"client": client})
        call("stop", run := names["run"])
        wait_until(lambda: call("status", run)["state"] == "stopped")
        assert call("resume", run)["state"] in ("queued", "running")
        exec(f"while {waiting}", names)
        assert "on 4 held-out" in capsys.readouterr().out

        assert [(each["id"], each["state"]) for each in call("runs")] == [(run, "finished")]
        assert call("metrics", run, after_step=18) == store.get(run).metrics()[18:] != []
        compared = call("evaluate", run, against=["random"], overrides=["eval.episodes=3"])
        assert (compared["reference"], compared["settings"]["episodes"]) == ("random", 3)
        reply = call("chat", run, "Hi", checkpoint="base", seed=1)
        assert "no adapter" in reply["model"]
        assert reply == call("chat", run, [{"role": "user", "content": "Hi"}], checkpoint="base", seed=1)
        (tmp_path / "asked.csv").write_text("prompt,id\nHi,007\n,008\n")
        predicted = call("predict", run, handle_file(tmp_path / "asked.csv"), suffix="jsonl")
        assert predicted["answered"] == 1 and any("Row 2: no completion" in each for each in predicted["remarks"])
        assert [row["id"] for row in read_file(Path(predicted["file"]), ())] == ["007", "008"]
        with zipfile.ZipFile(call("export", run)) as archive:
            assert f"grpo-{run}/adapter_model.safetensors" in archive.namelist()
        assert call("push", run, "by-api") == f"{hub.url}/tester/by-api" and hub.repos["tester/by-api"].private
        client.close()
