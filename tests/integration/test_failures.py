"""A full disk, no memory, a crash and a Hub that refuses or is dead: each has a cause and a remedy, and costs nothing.

The disk is simulated, unless SMALL_DISK names a folder on a file system of a few megabytes, which is then filled.
"""

import errno
import io
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import constants

from grpo_lab.config.loading import to_toml
from grpo_lab.core.errors import InputError
from grpo_lab.core.failures import DISK_FULL
from grpo_lab.models import download
from grpo_lab.process.sandbox import Sandbox
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.store import RunStore
from grpo_lab.training.worker import work
from tests.support.runs import assert_same_run, resume_here
from tests.support.stand_in_hub import Handler, Repo
from tests.support.tiny import tiny_config, train_here

LARGEST_SMALL_DISK = 64 * 2**20


class RealDisk:
    def __init__(self, folder):
        assert shutil.disk_usage(folder).total <= LARGEST_SMALL_DISK, "SMALL_DISK is not small"
        self.folder = Path(folder)

    def fill(self):
        with suppress(OSError), (self.folder / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass

    def free(self):
        (self.folder / "filler").unlink()


class SimulatedDisk:
    """Files can still be made, renamed and deleted, but nothing can be written to them."""

    def __init__(self, folder):
        self.folder, self.patches = folder, pytest.MonkeyPatch()

    def fill(self):
        real_open = io.open

        def no_room(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def full_open(path, mode="r", *arguments, **options):
            file = real_open(path, mode, *arguments, **options)
            if str(path).startswith(str(self.folder)) and "r" not in mode:
                file.write = no_room
            return file

        def failing_save(*_):
            raise RuntimeError("[enforce fail at inline_container.cc:668] . unexpected pos 704 vs 598")

        for name, stand_in in {"io.open": full_open, "builtins.open": full_open, "torch.save": failing_save}.items():
            self.patches.setattr(name, stand_in)

    def free(self):
        self.patches.undo()


@pytest.fixture
def disk(monkeypatch):
    small = os.environ.get("SMALL_DISK")
    with tempfile.TemporaryDirectory(dir=small) as folder:
        monkeypatch.setenv("GRPO_LAB_HOME", folder)
        disk = (RealDisk if small else SimulatedDisk)(Path(folder).resolve())
        yield disk
        with suppress(FileNotFoundError):
            disk.free()


@pytest.fixture(scope="module")
def straight(rhythm_model, tmp_path_factory):
    config = tiny_config(rhythm_model, train__save_steps=2, train__eval_steps=4, eval__episodes=2)
    return train_here(RunStore(tmp_path_factory.mktemp("straight")), config)


def doing_at(refresh, action):
    class ActsAtStep(Reporter):
        def report(self, phase, done=0, total=0):
            super().report(phase, done, total)
            if (phase, done) == refresh:
                action()

    return ActsAtStep


@pytest.mark.parametrize(
    ("when", "saved"), [("queued", []), ("step", [2]), ("checkpoint", [2]), ("evaluation", [2, 4])]
)
def test_a_full_disk_is_named_though_the_status_cannot_be_written(when, saved, straight, cli, disk, monkeypatch):
    run, save = RunStore().create(straight.config), torch.save

    def filling_save(*arguments):
        if run.checkpoints():
            disk.fill()
        (save if torch.save is filling_save else torch.save)(*arguments)

    with monkeypatch.context() as patches:
        if when == "queued":
            disk.fill()
        elif when == "checkpoint":
            patches.setattr(torch, "save", filling_save)
        work(doing_at({"step": ("grpo", 3), "evaluation": ("evaluating", 1)}.get(when), disk.fill)(run))
        disk.fill()  # whatever room the worker made has been taken
        assert (run.status().state, run.status().failure) == ("failed", DISK_FULL), run.log_ending()
        assert list(run.checkpoints()) == saved and not RunStore().queue() and "failed" in cli("runs")
        assert "Free some space" in cli("resume", run.id, code=1)
        disk.free()
    assert run.status().failure == DISK_FULL
    resume_here(run)
    assert_same_run(straight, run)


def test_on_a_full_disk_a_new_run_is_refused_and_an_old_one_can_be_deleted(straight, cli, disk, tmp_path):
    (tmp_path / "run.toml").write_text(to_toml(straight.config))
    store = RunStore()
    shutil.copytree(straight.folder, store.folder / "old")
    disk.fill()
    assert "is full" in cli("train", tmp_path / "run.toml", code=1)
    cli("delete", "old")
    assert not list(store.folder.iterdir())


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_is_named_and_resumes(allocate, straight, store):
    run = train_here(store, straight.config, doing_at(("grpo", 3), lambda: allocate(2**56)))
    assert (run.status().failure.cause, list(run.checkpoints())) == ("Memory ran out.", [2])
    resume_here(run)
    assert_same_run(straight, run)


def test_a_sandbox_that_the_kernel_kills_points_at_memory():
    with pytest.raises(InputError, match="Layer big was killed, most likely because memory ran out"):
        Sandbox("it", psutil.Process).call("kill", seconds=60, what="Layer big")


def refusing(status, code=None):
    return lambda handler: handler.answer({"error": "No"}, status, {"X-Error-Code": code} if code else {})


def gated(handler, route=Handler.route):
    (refusing(401, "GatedRepo") if "/resolve/" in handler.path else route)(handler)


def hanging_up(handler):
    handler.close_connection = True


def silent(handler):
    handler.rfile.read(1)  # until the client gives up


@pytest.fixture
def hub_turns(hub, rhythm_model, monkeypatch, tmp_path):
    hub.repos["org/model"] = Repo(False, {file.name: file.read_bytes() for file in Path(rhythm_model).iterdir()})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # so that both are put back
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")

    def turn(behaviour):
        monkeypatch.setattr(download, "ANSWER_SECONDS", 0.2 if behaviour is silent else 60)
        for method in ("do_GET", "do_HEAD"):
            monkeypatch.setattr(Handler, method, behaviour)

    return turn


@pytest.mark.parametrize(
    ("behaviour", "cause", "remedy"),
    [
        (gated, "is gated", "Accept its terms"),
        (refusing(401), "no such model", "HF_TOKEN"),
        (refusing(503), "cannot be reached", "try again"),
        (hanging_up, "cannot be reached", "connection"),
        (silent, "cannot be reached", "connection"),
    ],
)
def test_a_hub_that_refuses_or_is_dead_is_named(behaviour, cause, remedy, hub_turns, store):
    hub_turns(behaviour)
    status = train_here(store, tiny_config("org/model")).status()
    assert status.state == "failed" and cause in status.failure.cause and remedy in status.failure.remedy


@pytest.mark.parametrize("behaviour", [refusing(503), hanging_up, silent])
def test_a_cached_model_trains_while_the_hub_is_dead(behaviour, hub_turns, store):
    download.download_model("org/model", lambda *_: None)
    hub_turns(behaviour)
    assert train_here(store, tiny_config("org/model", train__max_steps=1)).status().state == "finished"
