"""From one file to another in this process, with a progress bar. No file is replaced that holds anything else."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tqdm.auto import tqdm

from grpo_lab.core.errors import InputError
from grpo_lab.core.failures import explained
from grpo_lab.core.fingerprints import file_digest
from grpo_lab.core.importing import importing
from grpo_lab.evaluation.comparison import digest
from grpo_lab.inference.prediction.job import Job, Predictions
from grpo_lab.inference.prediction.prompts import prompt_reader
from grpo_lab.inference.prediction.writers import check_fits, suffix_of
from grpo_lab.runs.run import Run


def predict_to_file(
    run: Run, source: Path, target: Path, checkpoint: str, sheet: str | None, overwrite: bool
) -> Predictions:
    suffix_of(target)
    source, target = source.expanduser().absolute(), target.expanduser().resolve()
    with explained():
        job = Job(run, source, checkpoint, sheet)
        output = _Output(job, run, target, overwrite)
        output.check()
        check_fits(target, job.table)
        try:
            _answer_with_a_bar(job)
        except KeyboardInterrupt:
            if any(job.log.windows()) and output.holds_nothing_finished():
                print(output.write(job.write), file=sys.stderr)
            print("Stopped. The same command goes on from here.", file=sys.stderr)
            raise
        return output.write(job.finish)


def _answer_with_a_bar(job: Job) -> None:
    read = prompt_reader(job.config, job.table)
    with importing("torch"):
        from grpo_lab.inference.prediction.answering import answer
        from grpo_lab.inference.resident import policy_for

    with tqdm(desc="Answering", total=job.table.size, unit="row", leave=False) as bar:
        is_first = True

        def show(done: int) -> None:
            nonlocal is_first
            if is_first:  # neither the loading nor the rows of earlier attempts count towards the rate
                is_first = False
                bar.reset()
                bar.n = bar.last_print_n = bar.initial = done
                bar.refresh()
            bar.update(done - bar.n)

        answer(job, read, policy_for(job.choice, training=False), show)


class _Output:
    """Remembers what it wrote, so that the same command can replace that and nothing else."""

    def __init__(self, job: Job, run: Run, target: Path, overwrite: bool) -> None:
        self.job, self.target, self.overwrite = job, target, overwrite
        self.receipt = job.folder / f"{digest([run.id, str(job.table.path), job.table.sheet, str(target)])}.txt"

    def check(self) -> None:
        target = self.target
        if target.is_dir():
            raise InputError(f"{target} is a folder. Name a file.")
        if target.exists() and target.samefile(self.job.table.path):
            raise InputError(f"{target} is the table itself. Write to another file.")
        if not (self.overwrite or self._contents() in ("nothing", "partial", "finished")):
            raise InputError(f"{target} exists already. Name another file, or replace it with --overwrite.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise InputError(f"{target} cannot be written: {error.strerror}.") from None

    def holds_nothing_finished(self) -> bool:
        return self._contents() in ("nothing", "partial")

    def write(self, writer: Callable[[Path], Predictions]) -> Predictions:
        self.check()  # again, as hours may have passed
        result = writer(self.target)
        state = "partial" if result.waiting else "finished"
        self.receipt.write_text(f"{state} {file_digest(self.target)}", encoding="utf-8")
        return result

    def _contents(self) -> str:
        if not self.target.exists() or not self.target.stat().st_size:
            return "nothing"
        if self.receipt.exists():
            state, _, written = self.receipt.read_text(encoding="utf-8").partition(" ")
            if written == file_digest(self.target):
                return state
        return "other data"
