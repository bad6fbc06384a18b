"""Errors whose message is written for the person using the product."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpo_lab.core.redaction import redact


class LabError(Exception):
    """Shown as its message alone, with no traceback."""

    exit_code: int

    def __str__(self) -> str:
        return redact(super().__str__())

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_error, (type(self), self.args, vars(self))


def rebuild_error(kind: type[LabError], args: tuple[Any, ...], attributes: dict[str, Any]) -> LabError:
    """For another process. Pickle would call the constructor with `args`, which a subclass's may not take."""
    error = OSError.__new__(kind) if issubclass(kind, OSError) else Exception.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class InputError(LabError):
    """Something the person gave cannot be used. The message names it."""

    exit_code = 2


class ConfigError(InputError):
    """One or more bad settings, by dotted key, so that a form can show each beside its field."""

    def __init__(self, problems: dict[str, str]) -> None:
        self.problems = {key: redact(message) for key, message in problems.items()}
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(f"{key}: {message}" for key, message in self.problems.items())


class WorkError(LabError):
    """The input was fine, but the work failed. The message gives the cause and a remedy."""

    exit_code = 1


class DiskFull(WorkError, OSError):
    """Whatever was being written is as it was before."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, DiskFull) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


class Stopped(Exception):
    """The run was asked to stop."""


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Bad input inside the block is this setting's fault."""
    try:
        yield
    except ConfigError:
        raise
    except InputError as error:
        raise ConfigError({key: str(error)}) from None
