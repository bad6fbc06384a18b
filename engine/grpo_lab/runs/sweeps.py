"""Several runs from one config, and what tells runs apart."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from grpo_lab.config.loading import INPUT_KEYS, override, settings_of, with_paths
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.stage_rates import with_stage_rates_scaled
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.runs.inputs import name_by_content
from grpo_lab.runs.run import MAX_NAME_LENGTH, Run

MAX_RUNS = 100
SWEEP_FILE = "sweep.txt"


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
        varied = with_stage_rates_scaled(config, override(config, changes))
        configs[name if len(name) <= MAX_NAME_LENGTH else f"{number} of {count}"] = varied
    return configs


def record_sweep(runs: Sequence[Run]) -> None:
    """Each of several runs that were queued together lists them all, in their order."""
    if len(runs) > 1:
        for run in runs:
            write_text(run.folder / SWEEP_FILE, "".join(f"{each.id}\n" for each in runs))


def sweep_ids(run: Run) -> list[str]:
    """With any that have since been deleted. A run that was queued alone is the only one of its sweep."""
    try:
        ids = (run.folder / SWEEP_FILE).read_text(encoding="utf-8", errors="replace").split()
    except FileNotFoundError:
        return [run.id]
    return ids if run.id in ids else [run.id]  # a folder may have been copied under another name


def with_sweeps_in_order(runs: Sequence[Run]) -> list[Run]:
    """Each sweep comes whole and in its own order, at the place of the first of its runs."""
    unplaced = {run.id: run for run in runs}
    ordered = []
    for run in runs:
        if run.id in unplaced:
            ordered += [unplaced.pop(run_id) for run_id in sweep_ids(run) if run_id in unplaced]
    return ordered


def differing_settings(configs: Sequence[RunConfig]) -> dict[str, list[Any]]:
    """By key, each config's value. Every run has its own copy of its files, so those go by their content."""
    tables: list[Mapping[str, Any]] = [settings_of(with_paths(each, name_by_content, INPUT_KEYS)) for each in configs]
    columns = {key: [table.get(key) for table in tables] for table in tables for key in table}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}
