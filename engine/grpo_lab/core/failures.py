"""From an exception to its cause and a remedy, in a person's words."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import httpx
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from pydantic import BaseModel, field_validator

from grpo_lab.core.errors import InputError, WorkError, is_disk_full
from grpo_lab.core.redaction import redact

SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
KILL_SIGNAL_CODE = -9  # what a process ends with when the kernel takes its memory back


# "unexpected" is an error that we do not recognise, so only its traceback can say more.
FailureKind = Literal["bad_input", "out_of_memory", "disk_full", "killed", "unexpected", "other"]


class Failure(BaseModel):
    """Code goes by `kind`. The cause and the remedy are for people, and may be reworded."""

    kind: FailureKind = "other"  # also for a stored failure that has none
    cause: str
    remedy: str

    @field_validator("cause")
    @classmethod
    def _without_secrets(cls, cause: str) -> str:
        return redact(cause)

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


KILLED = Failure(
    kind="killed",
    cause="The worker was killed, the machine shut down or memory ran out.",
    remedy="Resume to continue from the last checkpoint. If it happens again, free some memory.",
)
DISK_FULL = Failure(
    kind="disk_full", cause="The disk is full.", remedy="Free some space and resume: saved checkpoints are whole."
)
OUT_OF_MEMORY = Failure(
    kind="out_of_memory",
    cause="Memory ran out.",
    remedy="Close other programs and resume, or start a run with fewer samples a prompt, fewer completion tokens or "
    "a smaller model.",
)
# Native code reports these in its own words, with no errno.
NO_MEMORY_WORDS = ("out of memory", "can't allocate memory", "cannot allocate memory", "std::bad_alloc")
NO_SPACE_WORDS = ("no space left", "quota exceeded", "not enough space on the disk")
TORCH_SAVE_WORDS = ("file write failed", "unexpected pos", "iostream error")


def explain(error: BaseException) -> Failure:
    if isinstance(error, InputError):
        remedy = "Correct that and start a new run. If it was a passing fault, resume."
        return Failure(kind="bad_input", cause=str(error), remedy=remedy)
    # Libraries wrap each other's errors, and the innermost is the most telling.
    for link in reversed(list(_chain(error))):
        known = _recognise(link)
        if known:
            return known
    return Failure(kind="unexpected", cause=f"{type(error).__name__}: {error}", remedy="The log has the traceback.")


def explain_exit(code: int) -> Failure:
    """For a worker that ended with no word of its own. A negative code is a signal's number."""
    if code == KILL_SIGNAL_CODE:
        return KILLED
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return Failure(
        cause=f"The worker ended abruptly ({how}).",
        remedy="Resume to continue from the last checkpoint. Its log may say more.",
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _recognise(error: BaseException) -> Failure | None:
    text = str(error).lower()
    if isinstance(error, GatedRepoError):
        return Failure(cause="The model is gated.", remedy=f"Accept its terms on its Hub page, and {SIGN_IN}.")
    if isinstance(error, HfHubHTTPError):
        status, path = error.response.status_code, error.response.url.path
        if isinstance(error, RepositoryNotFoundError) or status in (401, 403, 404):
            return Failure(
                cause=f"The Hub has no such model or adapter, or will not show it to you ({status} for {path}).",
                remedy=f"Check the spelling of its id. If it is private, {SIGN_IN}.",
            )
        return Failure(cause=f"The Hub answered with error {status}.", remedy="Wait a while and try again.")
    if isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled | httpx.TransportError):
        return Failure(
            cause="The Hub cannot be reached, and the model is not in the cache.",
            remedy="Check the connection and try again, or give a folder that holds the model.",
        )
    if isinstance(error, MemoryError) or any(words in text for words in NO_MEMORY_WORDS):
        return OUT_OF_MEMORY
    if is_disk_full(error) or any(words in text for words in NO_SPACE_WORDS + TORCH_SAVE_WORDS):
        return DISK_FULL
    if isinstance(error, FloatingPointError):
        return Failure(cause=f"Training diverged: {error}.", remedy="Start a run with a lower learning rate.")
    return None


@contextmanager
def explained() -> Iterator[None]:
    """For work that loads a model or a tokenizer."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        raise WorkError(str(explain(error))) from None
