"""Fingerprints of the files that a run's rewards and environment read where they lie, by an absolute path."""

from pathlib import Path

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import append_record, read_records
from grpo_lab.core.fingerprints import data_digest

OUTSIDE_FILES_LOG = "outside_files.jsonl"


class OutsideFiles:
    """A log, as several sandboxes add to it at once."""

    def __init__(self, run_folder: Path) -> None:
        self.log = run_folder / OUTSIDE_FILES_LOG
        self.digests: dict[Path, str | None] = {}  # None for a file that the code itself writes
        self._offset = 0
        self._catch_up()

    def note_read(self, file: Path) -> None:
        self._catch_up()
        if file in self.digests:
            self._check(file)
        else:
            self._record(file, data_digest(file))

    def note_written(self, file: Path) -> None:
        """It is a cache or a log, then, and is meant to change."""
        self._catch_up()
        if self.digests.get(file):
            self._record(file, None)

    def check_unchanged(self) -> None:
        for file in self.digests:
            if file.is_file():
                self._check(file)

    def check_none_is_missing(self) -> None:
        for file, digest in self.digests.items():
            if digest and not file.is_file():
                raise self._refusal(file, "is missing")

    def _catch_up(self) -> None:
        try:
            for record, offset in read_records(self.log, self._offset):
                path, self._offset = Path(record["path"]), offset
                if path not in self.digests or record["sha256"] is None:
                    self.digests[path] = record["sha256"]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.log} is damaged. Each line must be a JSON object with a path and a sha256."
            ) from None

    def _record(self, file: Path, digest: str | None) -> None:
        self.digests[file] = digest
        append_record(self.log, {"path": str(file), "sha256": digest})

    def _check(self, file: Path) -> None:
        if self.digests[file] not in (None, data_digest(file)):
            raise self._refusal(file, "has changed")

    def _refusal(self, file: Path, how: str) -> InputError:
        return InputError(
            f"{file} {how} since the rewards or the environment of run {self.log.parent.name} read it, so scores from "
            "before and after cannot be compared. Put the earlier file back, or start a new run. If no score depends "
            f"on it, delete its lines in {self.log}."
        )
