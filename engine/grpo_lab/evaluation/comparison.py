"""What to evaluate: who is compared, on which tasks, and where the result is kept. Imports no torch."""

import filecmp
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from grpo_lab.config.loading import (
    INPUT_KEYS,
    Overrides,
    load_config,
    override,
    override_values,
    settings_of,
    with_paths,
)
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import check_source
from grpo_lab.core.errors import InputError, blaming
from grpo_lab.core.redaction import redact
from grpo_lab.evaluation.api_model import API_PREFIX, ApiModel
from grpo_lab.runs.choices import ModelChoice, base_choice, choose, outside_choice, step_named
from grpo_lab.runs.inputs import name_by_content
from grpo_lab.runs.provenance import check_unchanged, provenance_of
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore

ADAPTER_PREFIX = "adapter:"
MODEL_PREFIX = "model:"
FEW_SHOT = "few-shot"
OWN_NAMES = ("base", "start", "trained", "recommended", "best")
CHANGEABLE = ("eval.", "env.", "rewards.", "layers.", "sampling.", "device", "precision", "check_adapter_base")
TASK_TABLES = ("env", "rewards", "layers", "sampling")


class Model(NamedTuple):
    choice: ModelChoice | ApiModel
    run: Run | None  # None for one from elsewhere, which may change under its name
    step: int | None = None  # GRPO's, if it is a run's start or checkpoint
    few_shot: bool = False

    @property
    def trained_weights(self) -> str | None:
        """Where they are, unless this is a run's base model or is behind a URL."""
        if isinstance(self.choice, ApiModel):
            return None
        if self.choice.adapter:
            return self.choice.adapter
        is_base = self.run and self.choice.model == self.run.config.model
        return None if is_base else self.choice.model


@dataclass(frozen=True)
class Comparison:
    run: Run  # the task is this run's, and so is the folder that keeps the result
    config: RunConfig
    judged: str = ""  # empty is the run's default checkpoint
    against: Sequence[str] = ()  # the verdict is against the first. Empty is start, base, best and scripted policies.
    other_tasks: Sequence[str] = ()  # presets, TOML files or runs' ids
    most_problems: int | None = None  # what a time budget allows

    def __post_init__(self) -> None:
        object.__setattr__(self, "judged", self.judged or self.run.config.default_checkpoint)

    @property
    def is_standard(self) -> bool:
        return self.judged == self.run.config.default_checkpoint and not self.against

    @cached_property
    def reference(self) -> str:
        if self.against:
            return self.against[0]
        is_the_start = self._is_own(self.judged) and self._checkpoint(self.run, self.judged).step == 0
        return "base" if is_the_start else "start"

    @cached_property
    def step(self) -> int:
        return self.run.saved_step()

    @cached_property
    def names(self) -> list[str]:
        if self.judged == self.reference:
            raise InputError(f"{redact(self.judged)} would be compared with itself. Choose another to compare it with.")
        if self.against:
            return list(dict.fromkeys([self.judged, *self.against]))
        if self.judged == "recommended":
            return ["base", "start", "recommended", "trained"]
        best = ["best"] if self.run.best_step() not in (None, self.step) else []
        return list(dict.fromkeys(["base", "start", self.judged, *best]))

    @cached_property
    def models(self) -> dict[str, Model]:
        """Any other name is a scripted policy's, which only the task can tell."""
        models = {name: self._model(name) for name in self.names}
        return {name: model for name, model in models.items() if model}

    @property
    def grpo_steps(self) -> dict[str, int]:
        """Of the policies that are this run's start or checkpoints."""
        steps = {}
        for name, model in self.models.items():
            if model.run == self.run and model.step is not None:
                steps[name] = model.step
        return steps

    def check_sources_unchanged(self) -> None:
        """Of every run that lends it a model or a task."""
        runs = [self.run, *(model.run for model in self.models.values()), *map(self._store.find, self.other_tasks)]
        for run in dict.fromkeys(filter(None, runs)):
            check_unchanged(run)

    def task_configs(self) -> dict[str, RunConfig]:
        """The other tasks' own data, rewards and sampling, with this evaluation's model and settings."""
        settings = self.config.eval.model_copy(update={"success_layer": None})
        configs = {}
        for name in self.other_tasks:
            run = self._store.find(name)
            source = run.config if run else load_config(name)
            tables = {table: getattr(source, table) for table in TASK_TABLES}
            configs[Path(name).name] = self.config.model_copy(update=tables | {"eval": settings})
        return configs

    @property
    def changes(self) -> dict[str, Any]:
        return self.changes_in(self.config)

    def changes_in(self, config: RunConfig) -> dict[str, Any]:
        """From the run's own settings, which a release with more settings leaves the same."""
        if config == self.run.config:
            return {}
        own, wanted = (settings_of(with_paths(each, name_by_content, INPUT_KEYS)) for each in (self.run.config, config))
        return {key: wanted.get(key) for key in sorted(own | wanted) if own.get(key) != wanted.get(key)}

    @property
    def result_file(self) -> Path:
        who = [] if self.is_standard else [self.names, [weights_key(model) for model in self.models.values()]]
        parts = [*self.changes.items(), *who, *map(self.changes_in, self.task_configs().values())]
        name = f"{self.step}-{digest(parts)}" if parts else str(self.step)
        return self.run.folder / "evaluations" / f"{name}.json"

    @property
    def _store(self) -> RunStore:
        return RunStore(self.run.folder.parent.parent)

    def _model(self, name: str) -> Model | None:
        """From `best`, `step 40`, `RUN:start`, `adapter:ID`, `model:ID` or `api:NAME@URL`, after any `few-shot:`."""
        if name == FEW_SHOT or name.startswith(f"{FEW_SHOT}:"):
            model = self._model(name.partition(":")[2] or "base")
            if model is None:
                raise InputError(f"{FEW_SHOT}: must be followed by a model, like {FEW_SHOT}:{MODEL_PREFIX}owner/name.")
            return model._replace(step=None, few_shot=True)
        if name.startswith(API_PREFIX):
            return Model(ApiModel.parse(name.removeprefix(API_PREFIX)), None)
        if name.startswith(MODEL_PREFIX):
            return self._other_model(name.removeprefix(MODEL_PREFIX))
        if name.startswith(ADAPTER_PREFIX):
            source = str(override(self.config, [f"adapter={name.removeprefix(ADAPTER_PREFIX)}"]).adapter or "")
            with blaming("adapter"):
                check_source(source, "adapter_config.json")
            return Model(outside_choice(self.config, source), None)
        run_id, _, checkpoint = name.partition(":")
        if other := self._store.find(run_id):
            return self._checkpoint(other, checkpoint)
        return self._checkpoint(self.run, name) if self._is_own(name) else None

    def _other_model(self, source: str) -> Model:
        if not source.strip():
            raise InputError(f"{MODEL_PREFIX} must be followed by a Hub id or a folder.")
        config = override(self.config, {"model": source, "quantization": "none"})
        if config.model == self.run.config.model:
            return self._checkpoint(self.run, "base")
        with blaming("model"):
            check_source(config.model, "config.json")
        return Model(base_choice(config), None)

    def _is_own(self, name: str) -> bool:
        return name in OWN_NAMES or name.removeprefix("step ").isdigit()

    def _checkpoint(self, run: Run, name: str) -> Model:
        choice = choose(run, name)._replace(device=self.config.device, precision=self.config.precision)
        if name == "base":
            return Model(choice, run)
        return Model(choice, run, 0 if name == "start" else step_named(run, name))


def with_changes(run: Run, overrides: Overrides) -> RunConfig:
    for key in override_values(overrides):
        if not key.startswith(CHANGEABLE):
            raise InputError(f"{key}: an evaluation can change only {', '.join(CHANGEABLE)}")
    return override(run.config, overrides)


def weights_key(model: Model) -> list[str | None]:
    """The same wherever the store is moved to."""
    if model.few_shot:
        return [FEW_SHOT, *weights_key(model._replace(few_shot=False))]
    if isinstance(model.choice, ApiModel):
        return list(model.choice)
    if model.run and model.trained_weights:
        return [model.run.config.model, Path(model.trained_weights).relative_to(model.run.folder.parent).as_posix()]
    key = [model.choice.model, model.choice.adapter]
    files = provenance_of(model.run).model_files if model.run else None
    if model.choice.revision or files:  # two runs may have met different weights under one name
        key.append(model.choice.revision or digest(files))
    return key


def have_equal_weights(first: Model, second: Model) -> bool:
    """As a run's checkpoints do after steps with no gradient."""
    if not (first.run and first.run == second.run and first.trained_weights and second.trained_weights):
        return False
    if first.few_shot != second.few_shot:
        return False
    names = [file.name for file in Path(first.trained_weights).glob("*model*.safetensors")]
    equal, _, _ = filecmp.cmpfiles(first.trained_weights, second.trained_weights, names, shallow=False)
    return bool(names) and equal == names


def digest(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
