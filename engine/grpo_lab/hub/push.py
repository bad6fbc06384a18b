"""Pushing a run to the Hub, in one commit."""

import tempfile
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo
from pydantic import ValidationError

from grpo_lab.core.errors import InputError
from grpo_lab.hub.client import NeedsConsent, check_repo_id, commit, connect, hub_errors, some_of
from grpo_lab.hub.export import Report, check_exportable, exported, report_nothing
from grpo_lab.hub.folders import files_in
from grpo_lab.hub.manifest import MANIFEST_FILE, Manifest
from grpo_lab.runs.run import Run

# What a loader would pick up, if another model left it beside ours.
MODEL_FILES = (
    *("adapter_*", "model*.safetensors*", "pytorch_model*", "config.json", "generation_config.json"),
    *("tokenizer*", "chat_template.*", "*processor_config.json", "*_tokens.json", "special_tokens_map.json"),
    *("vocab.json", "merges.txt"),
)


def push_run(
    run: Run,
    repo_id: str,
    private: bool = True,
    token: str | None = None,
    checkpoint: str = "",
    merged: bool = False,
    replace: bool = False,
    report: Report = report_nothing,
) -> tuple[str, Manifest]:
    """Returns the repository's URL. Without `replace`, raises NeedsConsent if it holds something else."""
    check_repo_id(repo_id, "my-adapter")
    check_exportable(run, checkpoint)
    api = connect("Pushing", token)
    with hub_errors(repo_id, "Push again."):
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(repo.repo_id)
        if private and not info.private:  # an existing repository keeps its visibility, whatever is asked for
            raise InputError(f"{repo.repo_id} exists and is public. Choose another name, or push it as public.")
        held = {file.rfilename for file in info.siblings or []} - {".gitattributes"}
        if held and not replace:
            _check_that_it_is_ours(api, info, held, run, merged)
        with exported(run, repo.repo_id, checkpoint, merged, report=report) as (folder, manifest):
            files = files_in(folder)
            stale = [name for name in held - files.keys() if _is_model_file(name)]
            message = f"Add GRPO step {manifest.step} of {run.id}"
            commit(api, repo.repo_id, "model", info.sha, message, files, stale)
    return str(repo), manifest


def _check_that_it_is_ours(api: HfApi, info: ModelInfo, held: set[str], run: Run, merged: bool) -> None:
    earlier = _earlier_export(api, info) if MANIFEST_FILE in held else None
    if earlier and (earlier.run, earlier.merged) == (run.id, merged):
        return
    if earlier:
        form = "merged" if earlier.merged else "not merged"
        what = f"step {earlier.step} of run {earlier.run}, {form}"
    else:
        what = f"something else: {some_of(held)}"
    raise NeedsConsent(
        f"{info.id} already holds {what}. Pushing replaces its card, weights "
        "and tokenizer. Its other files and its history stay."
    )


def _earlier_export(api: HfApi, info: ModelInfo) -> Manifest | None:
    with tempfile.TemporaryDirectory() as scratch:
        file = api.hf_hub_download(info.id, MANIFEST_FILE, revision=info.sha, local_dir=scratch)
        try:
            return Manifest.model_validate_json(Path(file).read_bytes())
        except ValidationError:
            return None


def _is_model_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in MODEL_FILES)
