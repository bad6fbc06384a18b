"""Pushing a run to the Hub, in one commit."""

import tempfile
from pathlib import Path

import httpx
from huggingface_hub import CommitOperationAdd, HfApi, RepoUrl, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from engine.errors import InputError, WorkError
from engine.failures import SIGN_IN
from engine.hub.export import export_run
from engine.runs.choices import step_named
from engine.runs.run import Run


def push_run(
    run: Run, repo_id: str, private: bool = True, token: str | None = None, checkpoint: str = "trained"
) -> str:
    """Returns the repository's URL. Without `token`, the machine's own sign-in is used."""
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise InputError(f"{repo_id!r} is not a repository id like your-name/my-adapter.") from None
    step = step_named(run, checkpoint)
    token = token or get_token()
    if not token:
        raise InputError(f"Pushing needs a Hugging Face token with write access: {SIGN_IN}.")
    if not (token.isascii() and token.isprintable()):
        raise InputError("The token has characters that no Hugging Face token has. Copy it again.")
    api = HfApi(token=token)
    try:
        repo = _open_repository(api, repo_id, private)
        with tempfile.TemporaryDirectory() as scratch:
            export_run(run, Path(scratch), repo.repo_id, checkpoint)
            files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
            operations = [CommitOperationAdd(path.relative_to(scratch).as_posix(), path) for path in files]
            api.create_commit(repo.repo_id, operations, commit_message=f"Add GRPO step {step} of {run.id}")
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403):
            raise WorkError(f"The Hub refused the token ({status}). It needs write access to {repo_id}.") from None
        raise WorkError(
            f"The Hub answered {status}: {error.server_message or 'no reason given'}. Push again."
        ) from None
    except (httpx.TransportError, OfflineModeIsEnabled, ConnectionError, RuntimeError) as error:
        # The client reports a failed upload of a large file as a RuntimeError.
        raise WorkError(f"The upload did not go through ({error}). Check the connection and push again.") from None
    return str(repo)


def _open_repository(api: HfApi, repo_id: str, private: bool) -> RepoUrl:
    repo = api.create_repo(repo_id, private=private, exist_ok=True)
    # An existing repository keeps its visibility, whatever is asked for.
    if private and not api.model_info(repo.repo_id).private:
        raise InputError(f"{repo.repo_id} exists and is public. Choose another name, or push it as public.")
    return repo
