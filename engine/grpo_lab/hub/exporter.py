"""Exporting from a process that must not import torch: `python -m grpo_lab.hub.exporter` does the work."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpo_lab.core.errors import LabError, WorkError
from grpo_lab.core.failures import OUT_OF_MEMORY, SEE_THE_LOG, Failure, explain
from grpo_lab.core.importing import importing
from grpo_lab.hub.folders import empty_folder, files_in, move_into
from grpo_lab.hub.manifest import MANIFEST_FILE, Manifest
from grpo_lab.process.children import start_module, wait_for_parent_to_leave
from grpo_lab.runs.choices import step_named
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore

PROBLEM_FILE = "problem.txt"
_one_at_a_time = threading.Lock()  # each holds a whole model in fp32


def default_name(run: Run, merged: bool) -> str:
    return f"grpo-{run.id}{'-merged' if merged else ''}"


def check_exportable(run: Run, checkpoint: str) -> None:
    """Before a folder or a repository is made for it."""
    step_named(run, checkpoint)
    check_unchanged(run)


@contextmanager
def exported(
    run: Run, repo_id: str, checkpoint: str, merged: bool, within: Path | None = None
) -> Iterator[tuple[Path, Manifest]]:
    """A checked export, in a folder that lasts for the block."""
    check_exportable(run, checkpoint)
    with _disk_errors(), tempfile.TemporaryDirectory(prefix=".exporting-", dir=within) as scratch:
        folder = Path(scratch) / "export"
        with _one_at_a_time:
            _in_a_child(run, folder, repo_id, checkpoint, merged)
        yield folder, Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())


def export_to_folder(run: Run, target: Path, checkpoint: str = "trained", merged: bool = False) -> Manifest:
    check_exportable(run, checkpoint)
    target = empty_folder(target)
    with exported(run, target.name, checkpoint, merged, within=target) as (folder, manifest):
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


def _in_a_child(run: Run, folder: Path, *request: str | bool) -> None:
    arguments = (str(run.folder), str(folder), json.dumps(request))
    with tempfile.TemporaryFile() as log:
        with start_module(__name__, *arguments, stdout=log, stderr=subprocess.STDOUT) as child:
            if not child.wait():
                return
        log.seek(0)
        ending = log.read()[-2000:].decode(errors="replace")
    if not (problem := folder.with_name(PROBLEM_FILE)).exists():
        raise WorkError(f"The export's process ended with code {child.returncode}, maybe for want of memory.\n{ending}")
    raise WorkError(problem.read_text(encoding="utf-8").replace(SEE_THE_LOG, f"\n{ending}"))


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, ConnectionError):
            raise  # the Hub's, which are OSErrors too
        raise WorkError(f"The export could not be written: {error.strerror}. Make room and try again.") from None


def _leave_with_parent() -> None:
    wait_for_parent_to_leave()
    os._exit(1)


def _main(run: Run, folder: Path, repo_id: str, checkpoint: str, merged: bool) -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if RunStore(run.folder.parent.parent).queue():
        os.environ["OMP_NUM_THREADS"] = "1"  # threads that compete with a run would slow both many times over
    with importing("torch"):
        from grpo_lab.hub.export import export_run

    try:
        export_run(run, folder, repo_id, checkpoint, merged)
    except Exception as error:
        failure = explain(error)
        if failure.cause == OUT_OF_MEMORY.cause:
            failure = Failure(cause=failure.cause, remedy="An export needs 4 bytes a parameter, outside the GPU.")
        folder.with_name(PROBLEM_FILE).write_text(str(error if isinstance(error, LabError) else failure), "utf-8")
        raise


if __name__ == "__main__":
    _main(Run(Path(sys.argv[1])), Path(sys.argv[2]), *json.loads(sys.argv[3]))
