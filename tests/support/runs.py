"""Waiting for runs, resuming them and comparing them."""

import shutil
import time

import torch
from safetensors.torch import load_file

from grpo_lab.core.files import read_records
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.store import RunStore
from grpo_lab.space.backup import Backup
from grpo_lab.training.worker import work
from tests.support.spaces import BACKUP


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first.final_adapter), weights(second.final_adapter), atol=0, rtol=0)
    assert first.rollouts_log.read_bytes() == second.rollouts_log.read_bytes()
    for stage in ("warm_start", "grpo"):
        untimed = [[record | {"step_time": 0} for record in run.metrics(stage)] for run in (first, second)]
        assert untimed[0] == untimed[1]
    checks = [[record | {"seconds": 0} for record, _ in read_records(run.validation_log)] for run in (first, second)]
    assert checks[0] == checks[1] != []


def resume_here(run):
    run.resume()
    work(Reporter(run))
    assert run.status().state == "finished", run.status()


def restored(home):
    Backup(store := RunStore(home), BACKUP).sync()
    return store


def copied_into(store, run):
    shutil.copytree(run.folder, store.folder / run.id)
    return store.get(run.id)
