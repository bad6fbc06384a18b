"""A worker's first job: fetching the run's base model and starting adapter, and fixing exactly which they are."""

import json
from functools import partial
from pathlib import Path

from grpo_lab.config.loading import REVISION_KEYS
from grpo_lab.core.errors import InputError, blaming
from grpo_lab.models.download import download_model, local_folder, work_offline
from grpo_lab.runs.provenance import parent_on_the_same_base, record_provenance
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run


def fix_sources(reporter: Reporter) -> None:
    """Refuses to go on with a run whose sources have changed."""
    run = reporter.run
    if run.config.adapter and not run.start_adapter.exists():
        _download(reporter, "adapter")
    if not (run.has_begun or run.config.model_revision) and (revision := _revision_of_the_adapters_base(run)):
        run.fix_setting("model_revision", revision)
    _download(reporter, "model")
    if run.config.backend.trainer == "unsloth" and run.config.model_revision and not run.final_adapter.exists():
        _check_that_it_is_the_newest(reporter)
    record_provenance(run)


def _download(reporter: Reporter, key: str) -> None:
    run, revision_key = reporter.run, REVISION_KEYS[key]
    source, revision = getattr(run.config, key), getattr(run.config, revision_key)
    if Path(source).is_absolute():
        return
    with blaming(revision_key):
        download = download_model(source, partial(reporter.report, "downloading"), revision)
    if download.hub_is_dead:
        work_offline()
        reporter.record_notes([f"The Hub did not answer, so the {key} came from the cache."])
    if not run.has_begun:  # a run of format 1 may have begun on any revision
        run.fix_setting(revision_key, download.commit)


def _check_that_it_is_the_newest(reporter: Reporter) -> None:
    """Unsloth loads the base that an adapter names, and is given no revision for it."""
    config = reporter.run.config
    if download_model(config.model, partial(reporter.report, "downloading")).commit != config.model_revision:
        raise InputError(
            f"backend.trainer: Unsloth loads the newest revision of {config.model}, and this run is on "
            f"{config.model_revision}. Download that revision, and give its folder as the model."
        )


def _revision_of_the_adapters_base(run: Run) -> str | None:
    config = run.config
    if not config.adapter or Path(config.model).is_absolute():
        return None
    if parent := parent_on_the_same_base(run):
        return parent.config.model_revision
    folder = Path(local_folder(config.adapter, config.adapter_revision))
    try:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
    except (OSError, ValueError):  # loading the adapter says what is wrong
        return None
    return settings.get("revision") if settings.get("base_model_name_or_path") == config.model else None
