"""Checking what a config points at, before a run is made. No model loads, and no user code runs in this process."""

from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub.utils import validate_repo_id
from pydantic import ValidationError

from grpo_lab.config.backends import check_backends
from grpo_lab.config.run_config import MAX_WEIGHT, RunConfig
from grpo_lab.core.errors import ConfigError, InputError, blaming
from grpo_lab.core.settings import suggest
from grpo_lab.envs.registered import RegisteredEnvironment
from grpo_lab.envs.registry import make_environment
from grpo_lab.process.user_code.modules import reward_functions
from grpo_lab.rewards.registry import BUILT_IN, split_key

ROWS_NAMED = 10


def validate_config(config: RunConfig) -> RunConfig:
    """The config with what was guessed or declared in code written in, so that the run records it."""
    if config.env.earlier_format:  # a copy of a stored run's settings makes a run of today's format
        config = config.model_copy(update={"env": config.env.model_copy(update={"run_format": None})})
    check_sources(config)
    check_backends(config)
    if config.train.max_steps == 0 and not config.warm_start.steps:
        raise ConfigError({"train.max_steps": "is 0, and there is no warm start, so nothing would be trained"})
    reason = config.train.why_clip_is_wrong()
    if reason:
        raise ConfigError({"train.epsilon_high": reason})
    for tracker in config.train.report_to:
        if find_spec(tracker) is None:
            raise ConfigError({"train.report_to": f"{tracker} is not installed. Run: pip install {tracker}"})
    with closing(make_environment(config.env)) as env:
        options = env.resolved_options()
        config = config.model_copy(update={"env": options}).with_layers(env.layers)
        check_layers(config)
        for name in config.rewards:
            if name in BUILT_IN and name not in env.layers:
                getattr(config.layers, name).check_options()
        check_environment(config, env)
    check_curriculum(config)
    return config


def check_environment(config: RunConfig, env: RegisteredEnvironment) -> None:
    """Refuse an unknown task, a warm start with nothing to imitate, and a layer with no answer to compare with."""
    tasks = env.task_names()
    for name in config.sampling.by_task or {}:
        if tasks is not None and name not in tasks:
            hint = suggest(name, tasks) if tasks else "It is not a mix of tasks."
            raise ConfigError({"sampling.by_task": f"the environment has no task {name!r}. {hint}"})
    if config.warm_start.steps and config.warm_start.source == "demonstrations":
        reason = env.why_no_demonstrations()
        if reason:
            raise ConfigError({"warm_start.steps": f"needs demonstrations. {reason}, or set this to 0."})
    comparing = [key for key in config.rewards if key in BUILT_IN and BUILT_IN[key].needs_answer]
    comparing = [key for key in comparing if key not in env.layers]
    if comparing:  # only then, as finding out may play episodes
        reason = env.why_no_answers()
        if reason:
            raise ConfigError({f"rewards.{comparing[0]}": f"compares replies with an answer. {reason}."})
    check_answers(config, env)


def check_answers(config: RunConfig, env: RegisteredEnvironment) -> None:
    """Refuse rows whose answer a layer cannot score, which would otherwise end the run when it reached them."""
    answers = env.answers()
    with closing(config.make_scorer(env.layers)) as scorer:
        unusable = scorer.unusable_answers([(each.answer, each.choices) for each in answers])
    if scorer.skips_unusable:  # but a layer that can read no answer at all is still refused
        counts = Counter(layer for _, layer, _ in unusable)
        unusable = [each for each in unusable if counts[each[1]] == len(answers)]
    if not unusable:
        return
    layer = unusable[0][1]
    rows = [f"{answers[place].place}: {reason}" for place, name, reason in unusable if name == layer]
    listed = "; ".join(rows[:ROWS_NAMED]) + ("; and more" if len(rows) > ROWS_NAMED else "")
    remedy = "Mend them, choose another layer, or turn on layers.skip_unusable_answers."
    problem = f"cannot score {len(rows):,} of {len(answers):,} answers. In {listed}. {remedy}"
    raise ConfigError({f"rewards.{layer}": problem})


def check_layers(config: RunConfig) -> None:
    if not any(config.rewards.values()):
        raise ConfigError({"rewards": "no layer has a weight, so there is nothing to learn from. Choose one."})
    success = config.eval.success_layer
    if success and success not in config.weights:
        raise ConfigError({"eval.success_layer": f"there is no such layer. {suggest(success, config.weights)}"})
    for name in (config.train.reward_schedules or {}).keys() - config.weights.keys():
        raise ConfigError({"train.reward_schedules": f"there is no layer {name!r}. {suggest(name, config.weights)}"})
    for key in config.rewards:
        file, name = split_key(key)
        if file:
            with blaming(f"rewards.{key}"):
                _check_function(Path(file), name)


def check_curriculum(config: RunConfig) -> None:
    named: dict[str, list[str | None]] = {"curriculum.levels": [*config.curriculum.levels]}
    named["curriculum.difficulty"] = [config.curriculum.difficulty]
    for number, stage in enumerate(config.stages, start=1):
        named[f"stages.{number}.difficulty"] = [stage.difficulty]
        with blaming(f"stages.{number}.rewards"):
            _check_stage_weights(stage.rewards, config.weights)
    for key, levels in named.items():
        for level in filter(None, levels):
            with blaming(key):
                _check_level(config, level)
    if config.raises_difficulty and not config.levels:
        raise ConfigError({"curriculum.levels": "a threshold needs the levels to climb, easiest first"})
    if config.raises_difficulty and not (config.train.eval_steps and config.eval.episodes):
        raise ConfigError({"train.eval_steps": "a threshold needs validation: keep this and eval.episodes above 0"})


def _check_stage_weights(given: dict[str, float], weights: dict[str, float]) -> None:
    for name, weight in given.items():
        if name not in weights:
            raise InputError(f"the run has no layer {name!r}. {suggest(name, weights)}")
        if abs(weight) > MAX_WEIGHT:
            raise InputError(f"a weight must be within ±{MAX_WEIGHT:,.0f}")
    if not any((weights | given).values()):
        raise InputError("no layer has a weight, so there is nothing to learn from")


def _check_level(config: RunConfig, level: str) -> None:
    if "difficulty" not in type(config.env).model_fields:
        raise InputError(f"the task {config.env.name} has no difficulty levels")
    try:
        config.at_difficulty(level)
        is_known = level in config.levels or not config.raises_difficulty or not config.levels
    except ValidationError:
        is_known = False
    if not is_known:
        raise InputError(f"there is no level {level!r}. {suggest(level, config.levels)}")


def _check_function(file: Path, name: str) -> None:
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    source = file.read_bytes()
    functions = reward_functions(source, file.name)
    if name.encode() not in source:  # it may also be imported or made by a factory, which only running shows
        raise InputError(f"{file.name} has no function {name}. {suggest(name, functions) if functions else ''}")


def check_sources(config: RunConfig) -> None:
    """Apart from parsing, because a stored run outlives the folders that it came from."""
    for key, marker in (("model", "config.json"), ("adapter", "adapter_config.json")):
        source = getattr(config, key)
        if source is not None:
            with blaming(key):
                check_source(source, marker)
    path = getattr(config.env, "path", None)
    if path and Path(path).is_absolute() and not Path(path).exists():
        raise ConfigError({"env.path": f"there is no file or folder {path}"})


def check_source(source: str, marker: str) -> None:
    if not Path(source).is_absolute():
        try:
            validate_repo_id(source)
        except ValueError:
            raise InputError(f"{source!r} is neither a folder nor a Hub id like owner/name") from None
    elif not Path(source).is_dir():
        raise InputError(f"there is no folder {source}")
    elif not (Path(source) / marker).is_file():
        raise InputError(f"the folder {source} has no {marker}")
