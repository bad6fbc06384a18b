"""A plan being written: the person's settings, the planner's beneath them, and a line to explain each choice."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple, Self

from grpo_lab.config.loading import config_from_keys
from grpo_lab.config.run_config import RunConfig

THE_PERSONS = "You set this."


class PlanLine(NamedTuple):
    topic: str
    choice: str
    reason: str
    keys: list[str]  # the settings that change it


class Draft:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.chosen: dict[str, Any] = {}
        self.lines: list[PlanLine] = []

    def copy(self) -> Self:
        return deepcopy(self)

    def is_given(self, *keys: str) -> bool:
        return any(key in self.given for key in keys)

    def choose(self, settings: Mapping[str, Any]) -> None:
        self.chosen |= {key: value for key, value in settings.items() if key not in self.given}

    def explain(self, topic: str, choice: str, reason: str, *keys: str) -> None:
        """The first key is the one that decides the choice."""
        self.lines.append(PlanLine(topic, choice, THE_PERSONS if keys[0] in self.given else reason, list(keys)))

    def config(self) -> RunConfig:
        """An empty setting of the person's keeps the planner from choosing, and leaves the default."""
        values = self.chosen | self.given
        return config_from_keys({key: value for key, value in values.items() if value is not None})
