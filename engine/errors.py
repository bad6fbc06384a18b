"""Errors whose message is written for the person using the product."""


class InputError(Exception):
    """Something the person gave cannot be used. The message names it; no traceback is shown."""


class ConfigError(InputError):
    """One or more bad settings, by dotted key, so that a form can show each beside its field."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("\n".join(f"{key}: {message}" for key, message in problems.items()))
        self.problems = problems
