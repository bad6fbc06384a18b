"""Errors whose message is written for the person using the product."""


class LabError(Exception):
    """Shown as its message alone, with no traceback."""

    exit_code: int


class InputError(LabError):
    """Something the person gave cannot be used. The message names it."""

    exit_code = 2


class ConfigError(InputError):
    """One or more bad settings, by dotted key, so that a form can show each beside its field."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("\n".join(f"{key}: {message}" for key, message in problems.items()))
        self.problems = problems


class WorkError(LabError):
    """The input was fine, but the work failed. The message gives the cause and a remedy."""

    exit_code = 1
