"""What a run rests on outside its own folder, and the checks that none of it has changed since."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, ValidationError

from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.core.fingerprints import model_fingerprint
from grpo_lab.process.user_code.outside_files import OUTSIDE_FILES_LOG, OutsideFiles
from grpo_lab.runs.run import Run

PROVENANCE_FILE = "provenance.json"
LIBRARIES = (
    *("grpo-lab", "torch", "transformers", "tokenizers", "peft", "trl", "accelerate", "datasets", "bitsandbytes"),
    *("math-verify", "vllm", "unsloth"),
)


class Provenance(BaseModel):
    """A Hub model has no files here, as the config has its commit. A run of format 1 has neither."""

    model_files: dict[str, str] = {}  # each file's SHA-256
    adapter_files: dict[str, str] = {}
    versions: dict[str, list[str]] = {}  # more than one if the run was resumed after an upgrade


def provenance_of(run: Run) -> Provenance:
    file = run.folder / PROVENANCE_FILE
    try:
        return Provenance.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return Provenance()
    except ValidationError:
        raise InputError(f"{file} is damaged. Repair it, or delete it to use the run without its checks.") from None


def record_provenance(run: Run) -> None:
    """At each start of a worker. Until something is trained, the run takes its sources as they are now."""
    if run.has_begun:
        check_unchanged(run)
        OutsideFiles(run.folder).check_none_is_missing()
        provenance = provenance_of(run)
        if not run.start_adapter.exists():
            _check_folder(run, "starting adapter", run.config.adapter or "", provenance.adapter_files)
    else:
        provenance = Provenance(
            model_files=_fingerprint(run.config.model), adapter_files=_fingerprint(run.config.adapter or "")
        )
        (run.folder / OUTSIDE_FILES_LOG).unlink(missing_ok=True)
        if parent := parent_on_the_same_base(run):
            check_base(parent)
    for library, version in _installed_versions().items():
        if version not in provenance.versions.setdefault(library, []):
            provenance.versions[library].append(version)
    write_text(run.folder / PROVENANCE_FILE, provenance.model_dump_json(indent=2))


def parent_on_the_same_base(run: Run) -> Run | None:
    """The run whose adapter this one starts from, if both name one model and the adapter's base is checked."""
    config = run.config
    adapter = Path(config.adapter or "")
    if not (adapter.is_absolute() and config.check_adapter_base):
        return None
    for folder in adapter.parents:
        parent = Run(folder)
        if (folder / "run.json").is_file() and not parent.damage and parent.config.model == config.model:
            return parent
    return None


def check_unchanged(run: Run) -> None:
    """Before anything is done or claimed that rests on the run's base model and its rewards' data."""
    check_base(run)
    OutsideFiles(run.folder).check_unchanged()


def check_base(run: Run) -> None:
    _check_folder(run, "base model", run.config.model, provenance_of(run).model_files)


def _check_folder(run: Run, what: str, source: str, recorded: dict[str, str]) -> None:
    """A folder that is gone has not changed: stored results stand, and loading it fails by itself."""
    if not (recorded and Path(source).is_dir()):
        return
    found = model_fingerprint(Path(source))
    changed = [name for name in sorted(recorded | found) if recorded.get(name) != found.get(name)]
    if changed:
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        raise InputError(
            f"The {what} in {source} has changed since run {run.id} trained on it ({', '.join(changed[:3])}{more}), "
            "so the run's weights and results do not belong with it. Put the earlier files back, or start a new run."
        )


def _fingerprint(source: str) -> dict[str, str]:
    return model_fingerprint(Path(source)) if Path(source).is_absolute() else {}


def _installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
