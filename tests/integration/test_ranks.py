"""Several processes: real ones on the CPU, over gloo on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from grpo_lab.config.loading import override
from grpo_lab.distributed import launch, rendezvous
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training import memory_plan, pipeline
from grpo_lab.training.worker import work
from tests.support.tiny import save_model, stopping_at, tiny_config, train_here

SAME = {"reward", "loss", "grad_norm", "learning_rate", "completions/mean_length"}
FAILING_FOLLOWER = """
import pathlib, sys
from grpo_lab.training import follower

def fail(*_):
    raise RuntimeError("no igloo here")

follower._follow = fail
follower.main(pathlib.Path(sys.argv[1]), 1)
"""


@pytest.fixture(autouse=True)
def one_group_at_a_time(monkeypatch):
    """So that one process and two have the same micro-batches, within which some terms of the loss are means."""
    monkeypatch.setattr(memory_plan, "CPU_ACTIVATION_BYTES", 0)


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate is set up once in a process. A worker has one process group in its life, and a test has several."""

    @contextmanager
    def leading(reporter):
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            with launch.leading(reporter) as process_group:
                yield process_group
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)

    monkeypatch.setattr(pipeline, "leading", leading)


def followers():
    return [
        each for each in psutil.Process().children(recursive=True) if "grpo_lab.training.follower" in each.cmdline()
    ]


def weights(run):
    (file,) = run.final_adapter.glob("*.safetensors")
    return load_file(file)


def assert_same_training(ours, expected):
    assert ours.status().state == expected.status().state == "finished", ours.status().failure
    for stage in ("warm_start", "grpo"):
        assert [each["step"] for each in ours.metrics(stage)] == [each["step"] for each in expected.metrics(stage)]
        for got, wanted in zip(ours.metrics(stage), expected.metrics(stage), strict=True):
            assert got.keys() == wanted.keys() and wanted["grad_norm"] > 0
            for key in got.keys() & SAME:
                assert got[key] == pytest.approx(wanted[key], rel=1e-3, abs=1e-5), (stage, got["step"], key)
    torch.testing.assert_close(weights(ours), weights(expected), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_two_processes_train_as_one_does_through_a_stop_and_a_resume(rhythm_model, store):
    """With a warm start, episodes, two updates a step and validation."""
    settings = {"mode": "episodes", "horizon": 3, "prompts_per_step": 4, "prompts_per_update": 2, "eval_steps": 2}
    settings |= {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1}
    config = tiny_config(
        rhythm_model,
        device="cpu",
        warm_start__steps=2,
        warm_start__optim="sgd",
        eval__episodes=4,
        **{f"train__{key}": value for key, value in settings.items()},
    )
    listening = []

    class Watching(stopping_at("grpo", 1)):
        def report(self, phase, done=0, total=0):
            if phase == "grpo":
                sockets = [each for process in (psutil.Process(), *followers()) for each in process.net_connections()]
                listening.extend(each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN)
            super().report(phase, done, total)

    alone, together = train_here(store, config), train_here(store, override(config, ["backend.processes=2"]), Watching)
    assert (together.status().state, together.saved_step(), followers()) == ("stopped", 1, []), together.status()
    together.resume()
    work(Reporter(together))
    assert_same_training(together, alone)
    assert (
        together.status().setup["processes"] == "DDP, 2 processes" and alone.status().setup["batches"][:6] == "1 of 2"
    )
    assert together.status().setup["batches"] == "1 of 1 prompts at a time"
    assert len(together.rollouts_log.read_text().splitlines()) == len(together.validation_log.read_text().splitlines())
    assert len(listening) > 2 and set(listening) == {"127.0.0.1"}
    assert not followers() and not list(together.folder.glob(".rendezvous*")) and "RANK" not in os.environ


@pytest.mark.slow
def test_fsdp_over_two_machines_trains_as_one_process_does_through_a_stop_and_a_resume(tmp_path, store):
    model = save_model(tmp_path / "tied", tie_word_embeddings=True, vocab_size=451)  # which two cannot halve
    (tmp_path / "size.py").write_text("def size(completions, **_): return [len(str(each)) for each in completions]")
    settings = {"device": "cpu", "lora__all_weights": True, "train__learning_rate": 1e-4}
    settings[f"rewards.{tmp_path / 'size.py'}:size"] = 1.0
    config = tiny_config(model, **settings, warm_start__steps=2, train__max_steps=3, train__entropy_coef=0.05)
    alone = train_here(store, config)
    run = store.create(override(config, ["backend.machines=2"]))
    for reporter in (stopping_at("grpo", 1), Reporter):
        with subprocess.Popen([sys.executable, "-m", "grpo_lab.distributed.rendezvous", run.id, "2"]) as other_machine:
            try:
                work(reporter(run))
                assert not run.status().failure and other_machine.wait(600) == 0
            finally:
                other_machine.kill()
        if run.status().state == "stopped":
            run.resume()
    assert_same_training(run, alone)
    assert run.status().attempt == 2 and run.status().setup["processes"] == "FSDP, 2 processes on 2 machines"


@pytest.mark.parametrize(("leader_has_left", "code"), [(False, 1), (True, 0)])
def test_a_followers_error_counts_whatever_it_says_unless_the_run_has_ended(leader_has_left, code, tmp_path):
    rendezvous.write_topology(tmp_path, rendezvous.Topology(2, 1, False, "cpu"))
    if leader_has_left:
        rendezvous.mark_ended(tmp_path)
    with subprocess.Popen([sys.executable, "-c", FAILING_FOLLOWER, tmp_path], stdin=subprocess.PIPE) as follower:
        assert follower.wait(600) == code
    failures = [file.read_text() for file in tmp_path.glob(rendezvous.FAILURE)]
    assert failures == ["Process 2 failed. RuntimeError: no igloo here"] * code


@pytest.mark.slow
def test_a_follower_that_is_killed_fails_the_run_and_says_so(model, store):
    class Killing(Reporter):
        def report(self, phase, done=0, total=0):
            if (phase, done) == ("grpo", 1):
                followers()[0].kill()
            super().report(phase, done, total)

    status = train_here(store, tiny_config(model, device="cpu", backend__processes=2), Killing).status()
    assert status.state == "failed" and "processes was killed" in status.failure.cause
