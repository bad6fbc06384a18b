"""An OpenEnv environment's settings. OpenEnv itself is imported only in the sandbox."""

import importlib.util
from collections.abc import Mapping

from pydantic import ValidationInfo, field_validator

from engine.envs.contract import Environment, Layer
from engine.envs.hosted.proxy import HostedEnvironment, HostedOptions
from engine.errors import ConfigError
from engine.settings import URL_PATTERN, Names, setting

TOKEN_VARIABLE = "GRPO_LAB_OPENENV_TOKEN"


class OpenEnvOptions(HostedOptions):
    path: str | None = setting(None, "Folder", "Instead of a URL: a folder with an OpenEnv Environment class.")
    url: str | None = setting(
        None,
        "Server URL",
        f"A private Space gets your Hub token; any other server gets {TOKEN_VARIABLE}.",
        pattern=URL_PATTERN,
        validate_default=True,
    )
    instructions: str = setting("", "Instructions", "The task, in your words. The actions are added.", widget="long")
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

    def settled_options(self) -> OpenEnvOptions:
        if importlib.util.find_spec("openenv") is None:
            raise ConfigError({"env.name": "OpenEnv is not installed. In the checkout: pip install '.[openenv]'"})
        return self.options

    @staticmethod
    def build(options: OpenEnvOptions) -> Environment:
        from engine.envs.hosted.openenv_episodes import OpenEnvWorld

        return OpenEnvWorld(options)
