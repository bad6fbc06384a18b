"""Exporting a run. The work needs torch, which the server must not import, so a child process does it."""

import os
import tempfile
import threading
import traceback
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.core.failures import explain
from grpo_lab.core.importing import importing
from grpo_lab.hub.folders import empty_folder, files_in, move_into
from grpo_lab.hub.manifest import Manifest
from grpo_lab.process import rpc
from grpo_lab.runs.choices import step_named
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore

LOG_ENDING = 2000  # characters of it that an error quotes
Report = Callable[[str], None]  # is told each stage as it begins
_one_at_a_time = threading.Lock()  # each holds a whole model in fp32


def report_nothing(stage: str) -> None:
    pass


def default_name(run: Run, merged: bool) -> str:
    return f"grpo-{run.id}{'-merged' if merged else ''}"


def check_exportable(run: Run, checkpoint: str) -> None:
    """Before a folder or a repository is made for it."""
    if step_named(run, checkpoint) == 0 and not run.start_is_trained:
        raise InputError(
            f"No checkpoint of run {run.id} did better than the base model on validation, so there is nothing to "
            "recommend. To export the last one all the same, choose the checkpoint trained."
        )
    check_unchanged(run)


@contextmanager
def exported(
    run: Run, repo_id: str, checkpoint: str, merged: bool, within: Path | None = None, report: Report = report_nothing
) -> Iterator[tuple[Path, Manifest]]:
    """A checked export, in a folder that lasts for the block."""
    check_exportable(run, checkpoint)
    with _disk_errors(), tempfile.TemporaryDirectory(prefix=".exporting-", dir=within) as scratch:
        folder = Path(scratch) / "export"
        with _one_at_a_time:
            manifest = _export_in_a_child(run, folder, repo_id, checkpoint, merged, report)
        yield folder, manifest


def export_to_folder(
    run: Run, target: Path, checkpoint: str = "", merged: bool = False, report: Report = report_nothing
) -> Manifest:
    check_exportable(run, checkpoint)
    target = empty_folder(target)
    with exported(run, target.name, checkpoint, merged, within=target, report=report) as (folder, manifest):
        move_into(folder, target)
    return manifest


def export_to_zip(run: Run, within: Path, checkpoint: str, merged: bool) -> tuple[Path, Manifest]:
    name = default_name(run, merged)
    with exported(run, name, checkpoint, merged) as (folder, manifest):
        target = within / f"{name}-step-{manifest.step}.zip"
        with zipfile.ZipFile(target, "w") as archive:
            for inner, file in files_in(folder).items():
                archive.write(file, f"{name}/{inner}")
    return target, manifest


def export_run(
    run: Run, folder: Path, repo_id: str, name: str = "", merged: bool = False, report: Report = report_nothing
) -> Manifest:
    """In this process: a checkpoint's weights, checked, with the tokenizer, config, curves, metrics and card.

    `repo_id` is what the card's code loads. After an error the folder holds nothing worth keeping.
    """
    step = step_named(run, name)
    check_unchanged(run)
    report(f"Writing and checking the weights of step {step}")
    with importing("torch"):
        from grpo_lab.hub.model_files import write_description, write_weights

    manifest, probe = write_weights(run, step, folder, merged)
    report("Writing the card and the curves")
    write_description(run, folder, repo_id, manifest, probe)
    return manifest


def _export_in_a_child(run: Run, folder: Path, repo_id: str, name: str, merged: bool, report: Report) -> Manifest:
    with tempfile.TemporaryFile() as log, closing(rpc.Client(__name__, log)) as client:
        call = client.call(run.folder, folder, repo_id, name, merged)
        try:
            for stage in call.items():
                report(stage)
        except rpc.ProcessEnded:
            code = client.process.wait()
            log.seek(0)
            ending = log.read()[-LOG_ENDING:].decode(errors="replace")
            raise WorkError(
                f"The export's process ended with code {code}, maybe for want of memory.\n{ending}"
            ) from None
        return call.result


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, ConnectionError):
            raise  # the Hub's, which are OSErrors too
        raise WorkError(f"The export could not be written: {error.strerror}. Make room and try again.") from None


def _export_on_the_cpu(
    send: rpc.Send, run_folder: Path, folder: Path, repo_id: str, name: str, merged: bool
) -> Manifest:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if RunStore(run_folder.parent.parent).queue():
        os.environ["OMP_NUM_THREADS"] = "1"  # threads that compete with a run would slow both many times over
    return export_run(Run(run_folder), folder, repo_id, name, merged, report=send)


def _as_lab_error(error: Exception) -> WorkError:
    failure = explain(error)
    if failure.kind == "out_of_memory":
        return WorkError(f"{failure.cause} An export needs 4 bytes a parameter, outside the GPU.")
    if failure.kind == "unexpected":
        trace = "".join(traceback.format_exception(error))
        return WorkError(f"{failure.cause}\n{trace[-LOG_ENDING:]}")
    return WorkError(str(failure))


if __name__ == "__main__":
    for incoming in rpc.incoming_calls():
        incoming.answer(_export_on_the_cpu, _as_lab_error)
