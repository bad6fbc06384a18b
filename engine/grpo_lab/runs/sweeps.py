"""Several runs from one config, and what tells runs apart."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from grpo_lab.config.loading import INPUT_KEYS, override, settings_of, with_paths
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError
from grpo_lab.runs.inputs import name_by_content
from grpo_lab.runs.run import MAX_NAME_LENGTH

MAX_RUNS = 100


def sweep(config: RunConfig, lists: Sequence[str]) -> dict[str, RunConfig]:
    """A named config for each combination of lists like `train.learning_rate=1e-5,1e-4` and `seed=0,1,2`."""
    axes: dict[str, list[str]] = {}
    for text in lists:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if not key or not values or key in axes:
            raise InputError(f"{text}: give each setting once, with its values, like train.learning_rate=1e-5,1e-4")
        axes[key] = [f"{key}={value}" for value in values]
    count = math.prod(map(len, axes.values()))
    if count > MAX_RUNS:
        raise InputError(f"That makes {count:,} runs, and at most {MAX_RUNS} can be queued at once.")
    configs = {}
    for number, changes in enumerate(product(*axes.values()), start=1):
        name = " ".join(changes)
        configs[name if len(name) <= MAX_NAME_LENGTH else f"{number} of {count}"] = override(config, changes)
    return configs


def differing_settings(configs: Sequence[RunConfig]) -> dict[str, list[Any]]:
    """By key, each config's value. Every run has its own copy of its files, so those go by their content."""
    tables: list[Mapping[str, Any]] = [settings_of(with_paths(each, name_by_content, INPUT_KEYS)) for each in configs]
    columns = {key: [table.get(key) for table in tables] for table in tables for key in table}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}
