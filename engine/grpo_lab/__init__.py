"""GRPO Lab's Python API. Each name is imported when it is first used, so `import grpo_lab` is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo_lab.api import evaluate, extend, load_config, open_run, plan, predict, train
    from grpo_lab.core.errors import LabError
    from grpo_lab.core.images import Image
    from grpo_lab.core.messages import Message, Prompt, Reply, Scores, ToolChat
    from grpo_lab.envs.contract import Environment, Episode, Layer, Outcome, Problem, ScriptedPolicy, Split
    from grpo_lab.envs.play import Control, Move

__all__ = [
    "Control",
    "Environment",
    "Episode",
    "Image",
    "LabError",
    "Layer",
    "Message",
    "Move",
    "Outcome",
    "Problem",
    "Prompt",
    "Reply",
    "Scores",
    "ScriptedPolicy",
    "Split",
    "ToolChat",
    "evaluate",
    "extend",
    "load_config",
    "open_run",
    "plan",
    "predict",
    "train",
]
_MODULES = ("core.errors", "core.images", "core.messages", "envs.contract", "envs.play", "api")  # the lightest first


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            found = vars(import_module(f"grpo_lab.{module}"))
            if name in found:
                return found[name]
    raise AttributeError(f"module 'grpo_lab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
