"""Every setting with its label and help, from the config's own typed models. It names no environment and no layer."""

from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from grpo_lab.config.run_config import RunConfig
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.rewards.registry import BUILT_IN, LayerOptions

SECTIONS = {
    "sampling": "Sampling",
    "warm_start": "Warm start",
    "train": "Optimiser, KL and loss",
    "lora": "LoRA",
    "eval": "Evaluation",
    "curriculum": "Curriculum",
    "backend": "Back ends",
}
NUMBERS = (int, float, int | None, float | None)


@cache
def specs_for(env_name: str) -> dict[str, FieldInfo]:
    """By dotted key, for a run of this task. The task's common options come before its advanced ones."""
    options = _titled(ENVIRONMENTS[env_name].Options, "env.")
    specs = dict(sorted(options.items(), key=lambda item: bool(hints_of(item[1]).get("advanced"))))
    specs |= _titled(RunConfig, "")
    for section in SECTIONS:
        specs |= _titled(type(RunConfig.model_fields[section].default), f"{section}.")
    specs |= _titled(LayerOptions, "layers.")
    for name, kind in BUILT_IN.items():
        specs |= _titled(kind, f"layers.{name}.")
    return specs


def hints_of(spec: FieldInfo) -> dict[str, Any]:
    return spec.json_schema_extra if isinstance(spec.json_schema_extra, dict) else {}


def _titled(model: type[BaseModel], prefix: str) -> dict[str, FieldInfo]:
    return {prefix + name: spec for name, spec in model.model_fields.items() if spec.title}
