import os
import signal
import tempfile

import pytest
from hypothesis import settings

from tests.support.stand_in_hub import StandInHub

# huggingface_hub reads these on import. With them, no test or child process can reach the real Hub.
HUB = StandInHub()
HUB_CACHE = tempfile.TemporaryDirectory()
for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
    os.environ.pop(name, None)
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": HUB_CACHE.name,
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OMP_NUM_THREADS": "1",  # tiny models gain nothing from threads, and several processes run at once
}

from grpo_lab.core.errors import InputError  # noqa: E402
from grpo_lab.core.importing import importing  # noqa: E402
from grpo_lab.envs.registry import ENVIRONMENTS  # noqa: E402
from grpo_lab.runs.store import RunStore  # noqa: E402
from grpo_lab_ui.cli.main import main  # noqa: E402

with importing("torch"):
    from tests.support import tiny
    from tests.support.runs import copied_into

# A shell's background jobs ignore Ctrl-C, and so would the tests that send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def hub():
    HUB.repos.clear()
    HUB.refuse_commits = False
    return HUB


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_LAB_HOME", str(tmp_path / "home"))
    return RunStore()


@pytest.fixture
def run(finished_run, store):
    """A copy that a test may change."""
    return copied_into(store, finished_run)


@pytest.fixture
def cli(capsys, store):
    def call(*arguments, code=0):
        capsys.readouterr()
        assert main([str(each) for each in arguments]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return call


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium  # the other tests need no Playwright

    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def stockfish():
    from grpo_lab.envs.rookworld.stockfish import find_stockfish

    try:
        return find_stockfish()
    except InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture
def spaces_env(monkeypatch):
    monkeypatch.setitem(ENVIRONMENTS, "spaces", tiny.Spaces)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def rhythm_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny-rhythm", teach=True, initializer_range=0.05)


@pytest.fixture(scope="session")
def finished_run(rhythm_model, tmp_path_factory):
    """Warm-started, trained and evaluated on Rhythm. Tests must not change it."""
    config = tiny.tiny_config(
        rhythm_model,
        warm_start__steps=10,
        warm_start__learning_rate=3e-3,
        train__save_steps=2,
        train__learning_rate=1e-3,
        train__eval_steps=0,
        eval__episodes=20,
    )
    run = tiny.train_here(RunStore(tmp_path_factory.mktemp("finished")), config)
    assert run.status().state == "finished", run.status()
    return run
