"""A run's settings. Imports no torch, so a bad one is refused before anything loads."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationError, ValidationInfo, field_validator, model_validator

from grpo_lab.config.sections import LENGTHS, Backend, Curriculum, Eval, Lora, Sampling, Stage, Train, WarmStart
from grpo_lab.core.errors import ConfigError
from grpo_lab.core.settings import Settings, setting, suggest
from grpo_lab.envs.contract import Layer
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.rewards.registry import BUILT_IN, LayerOptions, split_key
from grpo_lab.rewards.scorer import Scorer

MAX_WEIGHT = 1e6
MAX_STAGES = 100


class RunConfig(Settings):
    model: str = setting(..., "Model", "A Hub id or a folder.")
    model_revision: str | None = setting(None, "Model revision", "Of a Hub model. Empty fixes the newest at the start.")
    adapter: str | None = setting(
        None, "Start from adapter", "A PEFT adapter's Hub id or folder, or a run's id. Optional."
    )
    adapter_revision: str | None = setting(
        None, "Adapter revision", "Of a Hub adapter. Empty fixes the newest at the start."
    )
    check_adapter_base: bool = setting(
        True, "Check the adapter's base", "Refuse an adapter that was made for a model of another name."
    )
    default_checkpoint: Literal["trained", "recommended"] = setting(
        "trained", "Default checkpoint", "For the verdict, chat and exports: the last, or the best on validation."
    )
    seed: int = setting(0, "Seed", "Fixes the adapter's start, the prompts and the samples.", ge=0, lt=2**32)
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "Device", "Auto takes an NVIDIA GPU if there is one, otherwise the CPU."
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting(
        "auto", "Precision", "Auto takes bf16 where it is fast, fp16 on older GPUs and fp32 on other CPUs."
    )
    quantization: Literal["auto", "none", "4bit"] = setting(
        "auto", "Quantisation", "4bit is QLoRA. Auto takes it only if the weights would fill half the memory."
    )
    gradient_checkpointing: Literal["auto", "on", "off"] = setting(
        "auto",
        "Gradient checkpointing",
        "Recompute activations: far less memory, for about a fifth more time.",
    )
    torch_compile: bool = setting(
        False, "Compile", "Sample faster with torch.compile, after a minute of compiling. A CPU needs a C++ compiler."
    )
    backend: Backend = Backend()
    env: SerializeAsAny[EnvOptions]
    rewards: dict[str, float] = Field(default_factory=dict, validate_default=True)
    layers: LayerOptions = Field(LayerOptions(), validate_default=True)
    sampling: Sampling = Sampling()
    warm_start: WarmStart = WarmStart()
    train: Train = Train()
    lora: Lora = Lora()
    eval: Eval = Eval()
    stages: list[Stage] = Field([], max_length=MAX_STAGES)
    curriculum: Curriculum = Curriculum()

    @model_validator(mode="wrap")
    @classmethod
    def _length_from_stages(cls, tables: Any, parse: Callable[[Any], Self]) -> Self:
        config = parse(tables)
        train = tables.get("train", {}) if isinstance(tables, dict) else None
        if config.stages_to_run and isinstance(train, dict) and all(train.get(key) is None for key in LENGTHS):
            steps = sum(stage.steps for stage in config.stages_to_run)
            return config.model_copy(update={"train": config.train.model_copy(update={"max_steps": steps})})
        return config

    @field_validator("curriculum")
    @classmethod
    def _starts_at_a_stage(cls, curriculum: Curriculum, info: ValidationInfo) -> Curriculum:
        if "stages" in info.data and curriculum.start_stage > (count := max(1, len(info.data["stages"]))):
            raise _KeyedError("start_stage", f"the last stage is {count}")
        return curriculum

    @field_validator("lora")
    @classmethod
    def _quantised_weights_are_frozen(cls, lora: Lora, info: ValidationInfo) -> Lora:
        if lora.all_weights and info.data.get("quantization") == "4bit":
            raise _KeyedError("all_weights", "4-bit weights cannot be trained. Set quantization to none, or use LoRA.")
        return lora

    @field_validator("env", mode="before")
    @classmethod
    def _typed_options(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        name = str(table.get("name", ""))
        if name not in ENVIRONMENTS:
            raise _KeyedError("name", f"no environment is called {name!r}. {suggest(name, ENVIRONMENTS)}")
        return ENVIRONMENTS[name].Options.model_validate(table)

    @field_validator("rewards")
    @classmethod
    def _every_layer_weighted(cls, given: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        options = info.data.get("env")
        return _weigh(given, options and ENVIRONMENTS[options.name].declared_layers(options))

    @field_validator("layers")
    @classmethod
    def _used_layers_are_set_up(cls, layers: Any, info: ValidationInfo) -> Any:
        for name in BUILT_IN.keys() & info.data.get("rewards", {}).keys():
            for option, value in getattr(layers, name):
                if value is None:
                    raise _KeyedError(f"{name}.{option}", "needs a value")
        return layers

    @property
    def weights(self) -> dict[str, float]:
        """By layer name, where a key of `rewards` may also name a file."""
        return {split_key(key)[1]: weight for key, weight in self.rewards.items()}

    @property
    def stages_to_run(self) -> list[Stage]:
        return self.stages[self.curriculum.start_stage - 1 :]

    @property
    def levels(self) -> list[str]:
        return self.curriculum.levels or list(ENVIRONMENTS[self.env.name].difficulties)

    @property
    def raises_difficulty(self) -> bool:
        return self.curriculum.threshold is not None or any(each.threshold is not None for each in self.stages_to_run)

    @property
    def has_curriculum(self) -> bool:
        return bool(self.stages or self.raises_difficulty or self.curriculum.difficulty)

    def at_difficulty(self, level: str) -> Self:
        options = type(self.env).model_validate(self.env.model_dump(exclude_none=True) | {"difficulty": level})
        return self.model_copy(update={"env": options})

    def make_scorer(self, env_layers: Mapping[str, Layer]) -> Scorer:
        """For the layers that are not the environment's own."""
        keys = [key for key in self.rewards if split_key(key)[1] not in env_layers]
        # A run of format 1 had no check of its answers, and must still resume.
        skips_unusable = self.layers.skip_unusable_answers or self.env.earlier_format == 1
        scorer = Scorer(keys, self.layers, skips_unusable)
        scorer.progress["max_steps"] = self.train.max_steps or 1
        return scorer

    def with_layers(self, declared: Mapping[str, Layer]) -> Self:
        """With weights for the environment's layers, which parsing cannot know if they are in a person's code."""
        try:
            return self.model_copy(update={"rewards": _weigh(self.rewards, declared)})
        except _KeyedError as error:
            raise ConfigError({f"rewards.{error.key}": str(error)}) from None


def _weigh(given: dict[str, float], declared: Mapping[str, Layer] | None) -> dict[str, float]:
    weights = {name: layer.weight for name, layer in (declared or {}).items()} | given
    names = [split_key(key)[1] for key in weights]
    for key, weight in given.items():
        file, name = split_key(key)
        if file is None and declared is not None and name not in (known := [*declared, *BUILT_IN]):
            raise _KeyedError(key, f"unknown layer. {suggest(name, known)} Your own is written file.py:function.")
        if file and not (file.endswith(".py") and name.isidentifier()):
            raise _KeyedError(key, "a function is written file.py:function")
        if file and names.count(name) > 1:
            raise _KeyedError(key, f"another layer is also called {name}. Rename the function.")
        if abs(weight) > MAX_WEIGHT:
            raise _KeyedError(key, f"a weight must be within ±{MAX_WEIGHT:,.0f}")
    return weights


class _KeyedError(ValueError):
    """Blames one key inside the table that is being checked."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def parse_config(tables: Mapping[str, Any]) -> RunConfig:
    try:
        return RunConfig.model_validate(tables)
    except ValidationError as error:
        raise ConfigError(dict(_explain(detail, tables) for detail in error.errors())) from None


def _explain(detail: Mapping[str, Any], tables: Mapping[str, Any]) -> tuple[str, str]:
    key = ".".join(str(part + 1) if isinstance(part, int) else part for part in detail["loc"])  # stages count from 1
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, _KeyedError):
        return f"{key}.{cause.key}", str(cause)
    if detail["type"] == "extra_forbidden":
        return key, f"unknown setting. {_nearest_key(key, tables)}"
    if detail["type"] == "missing" or detail["input"] is None:
        return key, "needs a value"
    if detail["type"] == "string_pattern_mismatch" and key.endswith("url"):
        return key, "must start with http:// or https://, and hold no password or key"
    return key, str(cause or f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r}")


def _nearest_key(key: str, tables: Mapping[str, Any]) -> str:
    known = list(RunConfig.model_fields)
    for section, field in RunConfig.model_fields.items():
        if isinstance(field.default, Settings):
            known += [f"{section}.{name}" for name in type(field.default).model_fields]
    known += [f"layers.{layer}.{name}" for layer, kind in BUILT_IN.items() for name in kind.model_fields]
    if key.startswith("stages."):
        return suggest(key.rpartition(".")[2], Stage.model_fields)
    if key.startswith("env."):
        known += [f"env.{name}" for name in ENVIRONMENTS[tables["env"]["name"]].Options.model_fields]
    in_another_table = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"Did you mean {' or '.join(in_another_table)}?" if in_another_table else suggest(key, known)
