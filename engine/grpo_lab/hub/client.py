"""Talking to the Hub: a client that never waits for ever, and its failures in a person's words."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_session,
    get_token,
    set_client_factory,
)
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.core.failures import SIGN_IN

SILENCE_SECONDS = 120


class NeedsConsent(InputError):
    """Nothing was changed. The same call goes ahead once the person has agreed to what the message says."""


def connect(purpose: str, token: str | None = None) -> HfApi:
    """Without `token`, the machine's own sign-in is used."""
    token = token or get_token()
    if not token:
        raise InputError(f"{purpose} needs a Hugging Face token with write access: {SIGN_IN}.")
    if not (token.isascii() and token.isprintable()):
        raise InputError("The token has characters that no Hugging Face token has. Copy it again.")
    _limit_silence()
    return HfApi(token=token)


def check_repo_id(repo_id: str, example: str) -> None:
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise InputError(f"{repo_id!r} is not a repository id like your-name/{example}.") from None


def commit(
    api: HfApi,
    repo_id: str,
    kind: str,
    parent: str | None,
    message: str,
    add: Mapping[str, Path],
    remove: Iterable[str],
) -> str:
    """All of it or none, and only if the repository is still at `parent`. Returns the new commit."""
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, file) for name, file in add.items()),
        *(CommitOperationDelete(name, is_folder=False) for name in remove),
    ]
    return api.create_commit(repo_id, operations, commit_message=message, repo_type=kind, parent_commit=parent).oid


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


@contextmanager
def hub_errors(repo_id: str, remedy: str) -> Iterator[None]:
    """`remedy` is for a fault that may pass."""
    try:
        yield
    except HfHubHTTPError as error:
        status, reason = error.response.status_code, (error.server_message or "no reason given").rstrip(".")
        if status in (401, 403):  # 403 is also the answer to a full storage quota, which its reason says
            message = f"The Hub refused the token ({status}: {reason}). It needs write access to {repo_id}."
            raise WorkError(message) from None
        raise WorkError(f"The Hub answered {status}: {reason}. {remedy}") from None
    except (httpx.TransportError, OfflineModeIsEnabled, LocalEntryNotFoundError, ConnectionError) as error:
        raise WorkError(f"The Hub cannot be reached ({error}). Check the connection. {remedy}") from None
    except (RuntimeError, ValueError) as error:  # a large file's failed transfer, or an error page that is not JSON
        raise WorkError(f"The transfer did not go through ({error}). {remedy}") from None


@cache
def _limit_silence() -> None:
    """Most of the library's calls pass timeout=None, which would override a default of the client's."""

    def limit(request: httpx.Request) -> None:
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: seconds or SILENCE_SECONDS for phase, seconds in limits.items()}

    hooks = [*get_session().event_hooks["request"], limit]
    set_client_factory(lambda: httpx.Client(event_hooks={"request": hooks}, follow_redirects=True, timeout=None))
