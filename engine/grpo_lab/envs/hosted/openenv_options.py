"""An OpenEnv environment's settings. OpenEnv itself is imported only in the sandbox."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationInfo, field_validator

from grpo_lab.core.errors import ConfigError
from grpo_lab.core.settings import URL_PATTERN, Json, Names, setting
from grpo_lab.envs.contract import Environment, Layer
from grpo_lab.envs.hosted.proxy import HostedEnvironment, HostedOptions

TOKEN_VARIABLE = "GRPO_LAB_OPENENV_TOKEN"
MAX_TASKS = 1_000_000  # as many as a split has seeds


class OpenEnvOptions(HostedOptions):
    path: str | None = setting(None, "Folder", "Instead of a URL: a folder with an OpenEnv Environment class.")
    url: str | None = setting(
        None,
        "Server URL",
        f"A private Space that you can open gets your Hub token. {TOKEN_VARIABLE}, if set, goes instead.",
        pattern=URL_PATTERN,
        validate_default=True,
    )
    instructions: str = setting("", "Instructions", "The task, in your words. The actions are added.", widget="long")
    reset_arguments: Json[dict[str, Any]] | None = setting(
        None, "Reset arguments", 'A JSON object for every reset, like {"dataset_name": "leg_counting"}.'
    )
    tasks: Json[int | list[Any]] | None = setting(
        None, "Tasks", "If reset is told its task: how many there are, or a JSON list of their ids.", advanced=True
    )
    task_argument: str = setting("index", "Task argument", "The argument of reset that takes one.", advanced=True)
    layer_fields: Names = setting([], "Fields as layers", "Numeric observation fields, which the model does not see.")
    max_turns: int = setting(8, "Turns", "An episode ends after this many replies.", ge=1, le=200)
    connections: int = setting(
        16, "Episodes at once", "Fewer are used if the server allows fewer.", ge=1, le=256, advanced=True
    )
    entry: str | None = setting(None, "Class", "Like server/game.py:Game. Empty finds the only one.", advanced=True)

    @field_validator("url")
    @classmethod
    def _one_source(cls, url: str | None, info: ValidationInfo) -> str | None:
        if bool(url) == bool(info.data.get("path")):
            raise ValueError("give either a URL or a folder")
        return url

    @field_validator("tasks")
    @classmethod
    def _some_tasks(cls, tasks: int | list[Any] | None) -> int | list[Any] | None:
        if isinstance(tasks, int) and not 0 < tasks <= MAX_TASKS:
            raise ValueError(f"must be from 1 to {MAX_TASKS:,}")
        if isinstance(tasks, list) and not 0 < len(tasks) == len(set(map(repr, tasks))):
            raise ValueError("must list at least one task, and none twice")
        return tasks

    def layers(self) -> dict[str, Layer]:
        return {
            "reward": Layer(1.0, "The server's reward."),
            "action_valid": Layer(0.5, "0 for an action that the server accepts, and −1 for any other reply."),
            **{name: Layer(1.0, f"The observation's {name}.") for name in self.layer_fields},
        }


class OpenEnv(HostedEnvironment):
    Options = OpenEnvOptions
    description = "Any OpenEnv environment, from its server or its folder."

    @classmethod
    def declared_layers(cls, options: OpenEnvOptions) -> Mapping[str, Layer]:
        return options.layers()

    def why_no_answers(self) -> str | None:
        return None if self.options.run_format else "An OpenEnv environment has none. Take the layer out"

    def resolved_options(self) -> OpenEnvOptions:
        if importlib.util.find_spec("openenv") is None:
            raise ConfigError({"env.name": "OpenEnv is not installed. In the checkout: pip install '.[openenv]'"})
        return self.options

    @staticmethod
    def build(options: OpenEnvOptions) -> Environment:
        from grpo_lab.envs.hosted.openenv_episodes import OpenEnvWorld

        return OpenEnvWorld(options)
