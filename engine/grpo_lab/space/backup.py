"""Keeping a store and a private dataset on the Hub the same. Each change to a run is one commit.

A run leaves the backup only if this disk once had it. So an empty disk, or a restore that failed, deletes nothing.
"""

import json
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub.errors import RepositoryNotFoundError

from grpo_lab.core.errors import InputError, LabError, WorkError
from grpo_lab.core.files import write_text
from grpo_lab.hub.client import check_repo_id, commit, connect, hub_errors, some_of
from grpo_lab.runs.store import RunStore
from grpo_lab.space.archives import pack, unpack
from grpo_lab.space.queue_end import ENDING_FILE

ARCHIVE = re.compile(r"runs/(\w[\w-]*)/([\w.-]+\.zip)")
SEEN_FILE = "seen_here.json"  # among the runs, so that whatever wipes them wipes it too
SQUASH_SECONDS = 3600
RETRIED = "It is tried again by itself."
ELSEWHERE = "or name another in the Space's variable GRPO_LAB_BACKUP"


class Backup:
    def __init__(self, store: RunStore, repo_id: str) -> None:
        check_repo_id(repo_id, "grpo-lab-backup")
        self.store, self.repo_id, self.api = store, repo_id, connect("Backing up")
        self._remote_ids: set[str] = set()
        self._head: str | None = None
        self._ending: bytes | None = None  # as the backup has it
        self._squashed_at, self._has_history = time.monotonic(), False

    def sync(self, on_restoring: Callable[[str], None] = lambda _: None) -> None:
        """One run's fault does not hold up the others. `on_restoring` gets each run's id before it is fetched."""
        with hub_errors(self.repo_id, RETRIED):
            files = self._open()
        remote: dict[str, set[str]] = defaultdict(set)
        for match in filter(None, map(ARCHIVE.fullmatch, files)):
            remote[match[1]].add(match[2])
        self._remote_ids = set(remote)
        local = {run.id for run in self.store.runs()}
        absent = {run_id for run_id in remote if not (self.store.folder / run_id).exists()}
        deleted = absent & self._remember(local)

        def restore(run_id: str, names: set[str]) -> None:
            on_restoring(run_id)
            self._restore(run_id, names)

        # Oldest first, as a run may start from an earlier one.
        jobs = [("deleted from the backup", self._delete, deleted), ("restored", restore, absent - deleted)]
        steps = []
        for done, job, ids in [*jobs, ("backed up", self._save, local)]:
            for run_id in sorted(ids):
                steps.append((f"Run {run_id} was not {done}.", partial(job, run_id, remote[run_id])))
        settings = ("The Space's settings were not backed up.", partial(self._sync_ending, ENDING_FILE in files))
        squash = ("Old backups were not cleared away.", partial(self._squash))
        problems = []
        for what, step in [settings, *steps, squash]:
            try:
                with hub_errors(self.repo_id, RETRIED):
                    step()
            except LabError as error:
                problems.append(f"{what} {error}")
            except OSError as error:
                problems.append(f"{what} {error.strerror or error}. If the disk is full, delete a run. {RETRIED}")
        if problems:
            raise WorkError("\n".join(problems[:3]))

    def still_to_restore(self) -> set[str]:
        return self._remote_ids - self._remember(set())

    def _open(self) -> set[str]:
        try:
            info = self.api.dataset_info(self.repo_id)
        except RepositoryNotFoundError:
            self.repo_id = self.api.create_repo(self.repo_id, repo_type="dataset", private=True, exist_ok=True).repo_id
            info, self._ending = self.api.dataset_info(self.repo_id), None
        files = {file.rfilename for file in info.siblings or []}
        foreign = {name for name in files if not ARCHIVE.fullmatch(name)} - {".gitattributes", "README.md", ENDING_FILE}
        if not info.private:
            raise InputError(f"The dataset {self.repo_id} is public, so it is not used. Make it private, {ELSEWHERE}.")
        if foreign:
            raise InputError(f"The dataset {self.repo_id} holds other files. Remove {some_of(foreign)}, {ELSEWHERE}.")
        self._head = info.sha
        return files

    def _remember(self, run_ids: set[str]) -> set[str]:
        """Returns every run that this disk has had."""
        file = self.store.folder / SEEN_FILE
        seen = set(json.loads(file.read_bytes())) if file.exists() else set()
        if run_ids - seen:
            write_text(file, json.dumps(sorted(seen | run_ids)))
        return seen | run_ids

    def _save(self, run_id: str, held: set[str]) -> None:
        folder = self.store.folder / run_id
        with self._scratch() as scratch:
            try:
                archives = pack(folder, Path(scratch), held)
            except WorkError:
                if folder.exists():
                    raise
                return  # deleted meanwhile, which the next round sees
            new = {f"runs/{run_id}/{name}": file for name, file in archives.items() if file}
            self._commit(f"Back up {run_id}", new, [f"runs/{run_id}/{name}" for name in held - archives.keys()])

    def _restore(self, run_id: str, names: set[str]) -> None:
        with self._scratch() as scratch:
            unpack({name: self._fetch(f"runs/{run_id}/{name}", scratch) for name in names}, self.store.folder / run_id)
        self._remember({run_id})

    def _delete(self, run_id: str, names: set[str]) -> None:
        self._commit(f"Delete {run_id}", {}, [f"runs/{run_id}/{name}" for name in names])

    def _sync_ending(self, is_held: bool) -> None:
        file = self.store.folder / ENDING_FILE
        with self._scratch() as scratch:
            if is_held and not file.exists():
                self._ending = self._fetch(ENDING_FILE, scratch).read_bytes()
                write_text(file, self._ending.decode())
            elif file.exists() and (content := file.read_bytes()) != self._ending:
                copy = Path(scratch) / ENDING_FILE
                copy.write_bytes(content)
                self._commit("Back up the Space's settings", {ENDING_FILE: copy}, [])
                self._ending = content

    def _squash(self) -> None:
        """Pruned checkpoints and deleted runs would otherwise count against the owner's storage for ever."""
        if self._has_history and time.monotonic() - self._squashed_at > SQUASH_SECONDS:
            self._squashed_at = time.monotonic()
            self.api.super_squash_history(self.repo_id, repo_type="dataset")
            self._has_history = False

    def _commit(self, message: str, add: dict[str, Path], remove: list[str]) -> None:
        """While a Space restarts, its old and its new process both write. `_head` keeps them from mixing a run."""
        if add or remove:
            self._head = commit(self.api, self.repo_id, "dataset", self._head, message, add, remove)
            self._has_history |= bool(remove)

    def _fetch(self, name: str, folder: str) -> Path:
        return Path(
            self.api.hf_hub_download(self.repo_id, name, repo_type="dataset", revision=self._head, local_dir=folder)
        )

    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix=".backup-", dir=self.store.home)
