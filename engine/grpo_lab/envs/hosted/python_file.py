"""A person's own environment, from one Python file."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo_lab.core.errors import InputError, blaming
from grpo_lab.core.settings import Json, setting
from grpo_lab.envs.contract import Environment, Layer
from grpo_lab.envs.hosted.proxy import HostedEnvironment, HostedOptions
from grpo_lab.process.user_code.modules import import_file


class PythonOptions(HostedOptions):
    path: str = setting(..., "Python file", "It defines one subclass of Environment.", widget="file")
    options: Json[dict[str, Any]] | None = setting(None, "Options", "A JSON object, which it gets as self.options.")


class PythonFile(HostedEnvironment):
    Options = PythonOptions
    description = "Your own environment: one Python file. docs/your-own-environment.md has an example."

    @classmethod
    def declared_layers(cls, options: Any) -> Mapping[str, Layer] | None:
        return None

    def resolved_options(self) -> PythonOptions:
        with blaming("env.path"):
            _ = self.layers
        return self.options

    @staticmethod
    def build(options: PythonOptions) -> Environment:
        module = import_file(Path(options.path))
        kinds = [
            kind
            for _, kind in inspect.getmembers(module, inspect.isclass)
            if issubclass(kind, Environment) and kind.__module__ == module.__name__
        ]
        if len(kinds) != 1:
            raise InputError(f"{Path(options.path).name} must define one subclass of Environment, not {len(kinds)}")
        return kinds[0]((options.options or {}) | options.difficulty_argument)
