"""The store, its logs and the engine thread, with real worker processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_lab.core.files import append_record, atomically, rewind_log
from grpo_lab.runs.curves import MAX_POINTS, charts_of
from grpo_lab.runs.engine_thread import EngineThread
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.store import RunStore
from tests.support.runs import wait_until
from tests.support.tiny import tiny_config


@pytest.mark.slow
def test_two_engines_run_one_queue_in_order_past_a_failure_and_close_with_a_checkpoint(model, store, hub):
    failing = store.create(tiny_config("org/missing"))
    cancelled = store.create(tiny_config(model))
    endless = store.create(tiny_config(model, train__max_steps=100_000, train__save_steps=100_000))
    last = store.create(tiny_config(model))
    cancelled.stop()
    assert store.queue() == [failing, endless, last]
    engines = [EngineThread(store), EngineThread(store)]
    for engine in engines:
        engine.start()
    try:
        wait_until(endless.metrics)
    finally:
        last.stop()
        for engine in engines:
            engine.close()
    outcomes = [(run.status().state, run.status().attempt) for run in (failing, cancelled, endless, last)]
    assert outcomes == [("failed", 1), ("stopped", 0), ("stopped", 1), ("stopped", 0)]
    assert list(endless.checkpoints()) == [len(endless.metrics())]
    assert "was closed" in endless.status().failure.cause


def test_stop_does_not_wait_for_loading(model, store):
    run = store.create(tiny_config(model))
    engine = EngineThread(store, until=[run])
    engine.start()
    wait_until(lambda: run.status().state == "running")
    run.stop()
    engine.join()
    assert (run.status().state, run.start_adapter.exists()) == ("stopped", False)


def test_a_worker_that_cannot_start_fails_its_run(model, store, tmp_path, monkeypatch):
    (tmp_path / "filelock.py").write_text("raise ImportError('broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run = store.create(tiny_config(model))
    EngineThread(store, until=[run]).run()
    assert run.status().state == "failed" and "broken install" in run.log_ending()


def test_a_damaged_status_spoils_no_other_run_and_resumes(model, store, cli):
    damaged, other = (store.create(tiny_config(model)) for _ in range(2))
    (damaged.folder / "status.json").write_text("")
    assert store.queue() == [other] and "interrupted" in cli("runs") and "damaged" in damaged.status().failure.cause
    damaged.resume()
    assert store.queue() == [other, damaged]


def test_a_run_that_could_not_be_opened_is_listed_once_it_can(model, store):
    run = store.create(tiny_config(model))
    aside = (run.folder / "run.json").rename(store.home / "run.json")
    assert store.runs() == []
    aside.rename(run.folder / "run.json")
    assert store.runs() == [run]


def test_a_run_whose_weights_are_anothers_base_is_not_deleted(model, store, cli):
    first = store.create(tiny_config(model, lora__all_weights=True))
    first.stop()
    shutil.copytree(model, first.checkpoint_folder("grpo") / "4")
    second = store.create(tiny_config(model, adapter=first.id))
    assert f"{second.id} has this run's weights" in cli("delete", first.id, code=2)


def test_polling_the_queue_reads_only_the_runs_that_are_in_it_or_changed(model, store, monkeypatch):
    waiting, first = (store.create(tiny_config(model)) for _ in range(2))
    first.stop()
    os.utime(first.folder / "status.json", (0, 0))
    for number in range(500):
        shutil.copytree(first.folder, store.folder / f"old-{number}")
    assert store.queue() == [waiting]
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or real_open(path, *a, **k))
    assert store.queue() == [waiting] and len(store.runs()) == 502
    assert opened == [waiting.folder / "status.json"]
    (resumed := RunStore().get("old-7")).resume()
    assert store.queue() == [waiting, resumed]


def test_a_half_made_run_is_cleared_once_it_is_surely_abandoned(store, monkeypatch):
    (store.folder / ".20270101-120000-rhythm-ab12.0123abcd" / "inputs").mkdir(parents=True)
    store.clear_leftovers()
    assert list(store.folder.iterdir()) and not store.runs()
    monkeypatch.setattr("grpo_lab.runs.store.ABANDONED_SECONDS", -1)
    store.clear_leftovers()
    assert not list(store.folder.iterdir())


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomically(tmp_path / "file") as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_log_reads_right_with_a_torn_line_and_after_a_rewind(tmp_path):
    log = tmp_path / "log.jsonl"
    for step in (1, 2, 3):
        append_record(log, {"step": step, "value": 1.0})
    with log.open("a") as file:
        file.write('{"step": 4, "val')
    assert read_columns(log).values("step").tolist() == [1, 2, 3]
    rewind_log(log, 1)
    for step in (2, 3, 4):
        append_record(log, {"step": step, "value": 2.0})
    assert read_columns(log).values("value").tolist() == [1, 2, 2, 2]


def test_a_long_runs_curves_are_thinned_and_end_on_its_newest_step(model, store):
    run = store.create(tiny_config(model))
    layers = {f"rewards/{name}/mean": 2.0 for name in run.config.rewards}
    for step in range(1, 2002):
        append_record(run.metrics_log(), {"step": step, "reward": step % 2, **layers})
    total, weighted, raw = charts_of(run)
    assert len(total.curves[0].steps) <= MAX_POINTS and total.curves[0].steps[-1] == 2001
    assert total.curves[0].smooth[-1] == pytest.approx(0.5, abs=0.01)
    assert [(a.raw[0], b.raw[0]) for a, b in zip(raw.curves, weighted.curves, strict=True)][2:] == [
        (2, 3),
        (2, 6),
    ]


def test_a_stored_failure_without_a_kind_still_opens(model, store):
    run = store.create(tiny_config(model))
    stored = '{"state": "failed", "queued_at": 1, "failure": {"cause": "It broke.", "remedy": "Mend it."}}'
    (run.folder / "status.json").write_text(stored)
    status = run.status()
    assert (status.state, status.failure.kind, str(status.failure)) == ("failed", "other", "It broke. Mend it.")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("worker.main(folder, lambda _: psutil.Process().kill())", "memory ran out"),
        ("worker.main(folder, lambda _: os._exit(7))", "exit code 7"),
        ("worker.main(folder, lambda _: ctypes.string_at(0))", "Segmentation fault"),
        ("psutil.Process().kill()", "memory ran out"),
    ],
)
@pytest.mark.skipif(os.name == "nt", reason="Windows has exit codes, not signals.")
def test_a_worker_that_dies_leaves_its_run_interrupted_with_the_cause(code, cause, model, store, monkeypatch):
    run = store.create(tiny_config(model))
    imports = "import ctypes, os, pathlib, psutil, sys; from grpo_lab.training import worker"
    script = f"{imports}; folder = pathlib.Path(sys.argv[1]); {code}"
    monkeypatch.setattr(
        "grpo_lab.runs.engine_thread.start_module",
        lambda _, folder, **log: subprocess.Popen([sys.executable, "-c", script, folder], stdin=subprocess.PIPE, **log),
    )
    EngineThread(store, until=[run]).run()
    assert run.status().state == "interrupted" and cause in run.status().failure.cause
    if "ctypes" in code:
        wait_until(lambda: "in string_at" in run.log_ending())
