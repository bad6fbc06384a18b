"""Backups, through the real huggingface_hub client to a stand-in Hub."""

import shutil

import pytest

from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.hub.folders import files_in
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.runs.store import RunStore
from grpo_lab.space import archives, backup
from grpo_lab.space.backup import Backup
from tests.support.runs import assert_same_run, restored, resume_here
from tests.support.spaces import BACKUP, VALIDATED, signed_in  # noqa: F401
from tests.support.stand_in_hub import TOKEN, Repo
from tests.support.tiny import tiny_config, train_here

pytestmark = pytest.mark.usefixtures("signed_in")


def contents(run):
    return {name: file.read_bytes() for name, file in files_in(run.folder).items() if not name.endswith(".lock")}


def copy_of(run, suffix):
    return shutil.copytree(run.folder, run.folder.with_name(f"{run.id}-{suffix}"))


def test_a_restore_is_exact_and_only_what_changed_is_sent(run, store, hub, tmp_path):
    Backup(store, BACKUP).sync()
    repo, later = hub.repos[BACKUP], restored(tmp_path / "later")
    assert repo.private and contents(later.get(run.id)) == contents(run)
    Backup(later, BACKUP).sync()
    assert len(repo.commits) == 1

    later.get(run.id).rename("Better")
    Backup(later, BACKUP).sync()
    assert [len(added) for added in repo.commits[1:]] == [1]
    assert restored(tmp_path / "last").get(run.id).status().name == "Better"


def test_a_backup_taken_while_the_worker_saves_and_prunes_resumes_exactly(
    model, store, spaces_env, tmp_path, monkeypatch
):
    """The worker takes a whole step, with a new checkpoint and a pruned one, in the middle of each backup."""
    settings = {"train__save_steps": 1, "train__save_total_limit": 1, "train__max_steps": 6} | VALIDATED
    config, moments = tiny_config(model, env__name="spaces", **settings), []

    class Recording(Reporter):
        def report(self, phase, done=0, total=0):
            super().report(phase, done, total)
            if phase == "grpo" and done in (3, 4):
                moments.append(shutil.copytree(self.run.folder, tmp_path / f"moment-{done}"))

    straight, real = train_here(RunStore(tmp_path / "straight"), config, Recording), archives._listing
    folder = store.folder / straight.id
    for stepping_at in (2, 3):  # of the listings: before the files are linked, and after
        calls = []

        def listing(path, calls=calls, stepping_at=stepping_at):
            found = real(path)
            calls.append(path)
            if len(calls) == stepping_at:
                shutil.rmtree(folder)
                shutil.copytree(moments[1], folder)
            return found

        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(moments[0], folder)
        (folder / "worker.log").write_text(str(stepping_at))
        monkeypatch.setattr(archives, "_listing", listing)
        Backup(store, BACKUP).sync()
        run = restored(tmp_path / f"after-{stepping_at}").get(straight.id)
        assert run.status().state == "interrupted" and list(run.checkpoints()) == [3]
    resume_here(run)
    assert_same_run(straight, run)


def test_a_deleted_run_stays_deleted_even_if_the_hub_was_down(run, store, hub, tmp_path, monkeypatch):
    kept, syncing = copy_of(run, "kept"), Backup(store, BACKUP)
    syncing.sync()
    store.delete(run)
    hub.failing = "."
    with pytest.raises(WorkError, match=r"503: Down for maintenance\. It is tried again"):
        syncing.sync()
    hub.failing = None
    monkeypatch.setattr(backup, "SQUASH_SECONDS", 0)
    syncing.sync()
    assert [each.id for each in (*store.runs(), *restored(tmp_path / "later").runs())] == [kept.name] * 2
    assert len(hub.repos[BACKUP].commits) == 1  # nor is it in the history


@pytest.mark.parametrize("fault", ["refused", "damaged", "missing"])
def test_a_failed_restore_wipes_nothing_and_holds_up_no_other_run(fault, run, store, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own retries
    sound = copy_of(run, "sound")
    Backup(store, BACKUP).sync()
    repo, later = hub.repos[BACKUP], RunStore(tmp_path / "later")
    whole, victim = dict(repo.files), next(name for name in repo.files if name.startswith(f"runs/{run.id}/start"))
    if fault == "refused":
        hub.failing = f"resolve/.*/{run.id}/start"
    elif fault == "damaged":
        repo.files[victim] = whole[victim][:5000] + b"garbled" + whole[victim][5007:]
    else:
        del repo.files[victim]
    broken = dict(repo.files)
    for _ in range(2):
        with pytest.raises(WorkError, match=f"Run {run.id} was not restored"):
            Backup(later, BACKUP).sync()
    assert repo.files == broken and [each.id for each in later.runs()] == [sound.name]

    hub.failing, repo.files = None, whole
    assert contents(restored(later.home).get(run.id)) == contents(run)


def test_an_old_and_a_new_process_never_mix_their_runs(run, store, hub, tmp_path):
    old = Backup(store, BACKUP)
    old.sync()
    later = restored(tmp_path / "later")
    shutil.rmtree(run.checkpoints()[2])
    old.sync()
    later.get(run.id).rename("Newer")
    Backup(later, BACKUP).sync()
    assert contents(restored(tmp_path / "last").get(run.id)) == contents(later.get(run.id))


def test_no_token_reaches_a_backup_and_the_logs_still_work(run, store, hub, tmp_path):
    other = "hf_" + "aB3" * 12
    run.worker_log.write_text(f"My reward function printed {TOKEN} and {other}\n")
    first, rest = run.rollouts_log.read_bytes().split(b"\n", 1)
    run.rollouts_log.write_bytes(first.replace(b"Plan one person's", TOKEN.encode().ljust(17), 1) + b"\n" + rest)
    assert TOKEN.encode() in run.rollouts_log.read_bytes()
    Backup(store, BACKUP).sync()
    sent = b"".join(hub.repos[BACKUP].files.values())
    assert b"My reward function printed" in sent and TOKEN.encode() not in sent and other.encode() not in sent
    assert step_rollouts(restored(tmp_path / "later").get(run.id), 2) == step_rollouts(run, 2)


@pytest.mark.parametrize(("repo", "why"), [(Repo(False), "is public"), (Repo(True, {"a.csv": b"1"}), "holds other")])
def test_a_dataset_that_is_public_or_in_use_is_left_alone(repo, why, run, store, hub):
    hub.repos[BACKUP] = repo
    with pytest.raises(InputError, match=why):
        Backup(store, BACKUP).sync()
    assert not repo.commits
