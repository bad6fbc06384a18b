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
from grpo_lab.runs.choices import step_named
from grpo_lab.runs.run import Run

# What a loader would pick up, if another model left it beside ours.
MODEL_FILES = (
    *("adapter_*", "model*.safetensors*", "pytorch_model*", "config.json", "generation_config.json"),
    *("tokenizer*", "chat_template.*", "*processor_config.json", "*_tokens.json", "special_tokens_map.json"),
    *("vocab.json", "merges.txt"),
)


class PushNeedsConsent(NeedsConsent):
    def __init__(self, message: str, repo_id: str, replaces_files: bool) -> None:
        super().__init__(message)
        self.repo_id, self.replaces_files = repo_id, replaces_files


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
    """Returns the repository's URL.

    Without `replace`, raises PushNeedsConsent if the repository holds something else, or would become public.
    """
    check_repo_id(repo_id, "my-adapter")
    check_exportable(run, checkpoint)
    api = connect("Pushing", token)
    with hub_errors(repo_id, "Push again."):
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(repo.repo_id)
        if private and not info.private:  # creating leaves an existing repository's visibility as it is
            raise InputError(f"{repo.repo_id} exists and is public. Choose another name, or push it as public.")
        goes_public = bool(info.private) and not private
        held = {file.rfilename for file in info.siblings or []} - {".gitattributes"}
        if not replace:
            _ask_if_need_be(repo.repo_id, _what_is_lost(api, info, held, run, checkpoint, merged), goes_public)
        with exported(run, repo.repo_id, checkpoint, merged, report=report) as (folder, manifest):
            files = files_in(folder)
            stale = [name for name in held - files.keys() if _is_model_file(name)]
            message = f"Add {step_in_words(manifest.step)} of {run.id}"
            commit(api, repo.repo_id, "model", info.sha, message, files, stale)
        if goes_public:  # last, so that a push that fails shows nothing to anyone
            api.update_repo_settings(repo.repo_id, private=False)
    return str(repo), manifest


def step_in_words(step: int) -> str:
    return f"GRPO step {step}" if step else "the model before GRPO"


def _ask_if_need_be(repo_id: str, lost: str | None, goes_public: bool) -> None:
    cautions = []
    if lost:
        cautions.append(
            f"{repo_id} already holds {lost}. Pushing replaces its card, weights and tokenizer. "
            "Its other files and its history stay."
        )
    if goes_public:
        cautions.append(f"{repo_id} is private. Pushing makes it public, with all its files and its history.")
    if cautions:
        raise PushNeedsConsent("\n".join(cautions), repo_id, replaces_files=bool(lost))


def _what_is_lost(api: HfApi, info: ModelInfo, held: set[str], run: Run, checkpoint: str, merged: bool) -> str | None:
    if not held:
        return None
    earlier = _earlier_export(api, info) if MANIFEST_FILE in held else None
    if earlier is None:
        return f"something else: {some_of(held)}"
    if (earlier.run, earlier.merged) == (run.id, merged):
        step = step_named(run, checkpoint)
        is_an_update = not checkpoint and step > earlier.step  # the run as it is now, after more training
        if step == earlier.step or is_an_update:
            return None
    return f"{step_in_words(earlier.step)} of run {earlier.run}, {'merged' if earlier.merged else 'not merged'}"


def _earlier_export(api: HfApi, info: ModelInfo) -> Manifest | None:
    with tempfile.TemporaryDirectory() as scratch:
        file = api.hf_hub_download(info.id, MANIFEST_FILE, revision=info.sha, local_dir=scratch)
        try:
            return Manifest.model_validate_json(Path(file).read_bytes())
        except ValidationError:
            return None


def _is_model_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in MODEL_FILES)
