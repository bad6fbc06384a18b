"""Life on a Space: its supervisor, and the deployed files in a process of their own."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from grpo_lab.runs.store import RunStore
from grpo_lab.space import supervisor
from grpo_lab.space.backup import Backup
from grpo_lab.space.queue_end import ENDING_FILE, editing_ending, read_ending
from grpo_lab.space.resuming import MOST_RESUMES, resume_by_itself, was_cut_short
from grpo_lab.space.status import Space, read_status
from grpo_lab.space.supervisor import Supervisor
from grpo_lab_ui.web.access import PASSWORD_HEADER
from tests.support.browser import free_port, go_to, open_page
from tests.support.runs import assert_same_run, restored, wait_until
from tests.support.spaces import BACKUP, SPACE, VALIDATED, exports_here, signed_in, space_environment  # noqa: F401
from tests.support.stand_in_hub import Repo
from tests.support.tiny import tiny_config, train_here

pytestmark = pytest.mark.usefixtures("signed_in", "exports_here")
PASSWORD = "the-owner's-password"


@pytest.fixture
def space(hub, monkeypatch):
    for name in ("POLL_SECONDS", "FIRST_RETRY_SECONDS", "LAST_RETRY_SECONDS", "VISIT_SECONDS"):
        monkeypatch.setattr(supervisor, name, 0.05)
    return hub.repos.setdefault(SPACE, Repo(private=True))


@contextmanager
def cared_for(store, backup=BACKUP):
    (supervisor_thread := Supervisor(store, Space(SPACE, backup))).start()
    try:
        yield
    finally:
        supervisor_thread.close()


def set_state(run, state):
    with run.editing_status() as status:
        status.state = state


def take_a_turn(run, store, ends="finished", **ending):
    with editing_ending(store) as edited:
        edited.push, edited.pause = ending.get("push", "nothing"), True
    set_state(run, "queued")
    wait_until(lambda: read_ending(store).runs == [run.id])
    run.stop() if ends == "stopped" else set_state(run, ends)


@contextmanager
def deployed_app(tree, hub, home):
    port = free_port()
    own = {
        "GRPO_LAB_HOME": str(home),
        "GRADIO_SERVER_PORT": str(port),
        "GRPO_LAB_BACKUP_SECONDS": "1",
        "GRPO_LAB_PASSWORD": PASSWORD,
        "PYTHONPATH": "",
    }
    environment = os.environ | space_environment(hub) | own
    with subprocess.Popen([sys.executable, "app.py"], cwd=tree, env=environment, stdout=subprocess.PIPE) as app:
        try:
            assert any(b"GRPO Lab is at" in line for line in app.stdout), "the app ended"
            yield app, f"http://127.0.0.1:{port}"
        finally:
            app.terminate()
            app.communicate()


@pytest.mark.slow
def test_a_deployed_space_that_restarts_with_an_empty_disk_restores_resumes_and_pauses(
    cli, model, hub, browser, tmp_path
):
    cli("deploy", SPACE, "--dry-run", tmp_path / "tree")
    config, home = tiny_config(model, train__max_steps=20, train__save_steps=2, **VALIDATED), tmp_path / "disk"
    run = RunStore(home).create(config)
    with deployed_app(tmp_path / "tree", hub, home) as (app, url):
        assert not httpx.get(url, timeout=60).is_error  # the request that keeps it awake
        wait_until(run.checkpoints)
        processes = [psutil.Process(app.pid), *psutil.Process(app.pid).children(recursive=True)]
        for child in processes[1:]:
            child.suspend()  # or the tiny run would be over before its first backup
        try:
            wait_until(lambda: any("checkpoints-grpo" in name for name in hub.repos[BACKUP].files))
            page = open_page(browser, url, extra_http_headers={PASSWORD_HEADER: PASSWORD})
            expect(page.locator("#backup-line")).to_contain_text("Last backup:")
            go_to(page, "Publish")
            expect(page.locator("#space-report")).to_contain_text(BACKUP)
            page.get_by_label("Then pause the Space").check()
            wait_until(lambda: b'"pause": true' in hub.repos[BACKUP].files.get(ENDING_FILE, b""))
            page.close()
        finally:
            for process in processes:
                process.kill()
    shutil.rmtree(home)

    with deployed_app(tmp_path / "tree", hub, home):
        straight = train_here(RunStore(tmp_path / "straight"), config)
        wait_until(lambda: hub.repos[SPACE].stage == "PAUSED")
        run = restored(tmp_path / "third").get(run.id)
    assert (run.status().state, run.status().attempt) == ("finished", 2)
    assert_same_run(straight, run)


def test_only_runs_that_nobody_stopped_resume_and_in_their_old_order(model, store, space, tmp_path):
    runs = killed, closed, stopped, failed, waiting = [store.create(tiny_config(model)) for _ in range(5)]
    stopped.stop()
    for run, state in ((killed, "running"), (closed, "stopped"), (failed, "failed")):
        set_state(run, state)
    Backup(store, BACKUP).sync()
    with cared_for(later := RunStore(tmp_path / "later")):
        wait_until(lambda: len(later.runs()) == len(runs) and len(later.queue()) == 3)
    assert [run.id for run in later.queue()] == [killed.id, closed.id, waiting.id]


def test_a_run_that_keeps_dying_in_one_place_is_given_up_on(run):
    def die_and_resume(times):
        for _ in range(times):
            set_state(run, "running")
            assert was_cut_short(run)
            resume_by_itself(run)
        return run.status()

    assert die_and_resume(MOST_RESUMES).state == "queued"
    run.checkpoints()[4].rename(run.checkpoint_folder("grpo") / "6")
    assert die_and_resume(MOST_RESUMES).state == "queued"
    assert "no longer resumed" in die_and_resume(1).failure.cause and not was_cut_short(run)


def test_it_stays_awake_during_a_run_and_until_that_is_backed_up(run, store, space, hub):
    def visits_go_on():
        before = space.visits
        wait_until(lambda: space.visits > before + 2)

    hub.refuse_commits = True
    with cared_for(store):
        set_state(run, "queued")
        visits_go_on()
        set_state(run, "finished")
        wait_until(lambda: "Storage is down" in read_status(store).problems.get("backup", ""))
        visits_go_on()

        hub.refuse_commits = False
        wait_until(lambda: not read_status(store).problems)
        before = space.visits
        time.sleep(0.5)
        assert space.visits <= before + 1


def test_it_pushes_and_then_pauses_but_only_once_all_is_backed_up(run, store, space, hub, tmp_path):
    hub.failing = f"{BACKUP}/commit"
    with cared_for(store):
        take_a_turn(run, store, push="adapter")
        wait_until(lambda: "ending" in read_status(store).problems)
        pushed = hub.repos[f"tester/grpo-{run.id}"]
        assert pushed.private and "adapter_model.safetensors" in pushed.files and space.stage == "RUNNING"
        hub.failing = None
        wait_until(lambda: space.stage == "PAUSED")

    space.stage = "RUNNING"
    with cared_for(later := RunStore(tmp_path / "later")):
        wait_until(lambda: read_status(later).backed_up_at)
    ending = read_ending(later)
    assert ending.pause and "was pushed to" in ending.outcome[1] and len(later.runs()) == 1
    assert space.stage == "RUNNING" and len(pushed.commits) == 1


def test_the_queue_has_not_ended_while_one_of_its_runs_is_still_to_be_restored(run, store, space, hub, tmp_path):
    with editing_ending(store) as ending:
        ending.push, ending.runs = "adapter", [run.id]
    Backup(store, BACKUP).sync()
    files = hub.repos[BACKUP].files
    late = files.popitem()
    with cared_for(later := RunStore(tmp_path / "later")):
        wait_until(lambda: "was not restored" in read_status(later).problems.get("backup", ""))
        files.update([late])
        wait_until(lambda: read_ending(later).outcome)
    assert f"Run {run.id} was pushed" in read_ending(later).outcome[1]


def test_a_push_that_keeps_failing_does_not_keep_the_space_billing(run, store, space, hub):
    hub.failing = "/api/models/"
    with cared_for(store):
        take_a_turn(run, store, push="merged")
        wait_until(lambda: space.stage == "PAUSED")
    assert "was not pushed. The Hub answered 503" in read_ending(store).outcome[1]


@pytest.mark.parametrize(
    ("ends", "backup", "why"), [("stopped", BACKUP, "someone stopped"), ("failed", None, "are off")]
)
def test_it_does_not_pause_on_a_person_or_on_the_only_copy(ends, backup, why, run, store, space):
    with cared_for(store, backup):
        take_a_turn(run, store, ends)
        wait_until(lambda: read_ending(store).outcome)
    assert why in read_ending(store).outcome[1] and space.stage == "RUNNING"


def test_a_space_without_a_token_says_so(store, space, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with cared_for(store):
        wait_until(lambda: "no HF_TOKEN secret" in read_status(store).problems.get("backup", ""))
