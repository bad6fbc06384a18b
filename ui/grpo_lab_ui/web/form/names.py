"""Readable names for a draft's runs."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from grpo_lab.config.loading import settings_of
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import ConfigError, blaming
from grpo_lab.runs.run import MAX_NAME_LENGTH
from grpo_lab.runs.store import RunStore
from grpo_lab.runs.sweeps import sweep
from grpo_lab_ui.web.form.demos import DEMOS
from grpo_lab_ui.web.form.draft import Draft

LONGEST_PART = 28
LONGEST_NAME = 60  # which leaves room for what a sweep varies
RUNS_COMPARED = 200


def task_title(settings: Mapping[str, Any]) -> str:
    if settings["env.name"] in DEMOS:
        return DEMOS[settings["env.name"]].title
    source = settings.get("env.path") or settings.get("env.url") or settings["env.name"]
    return short_source(source)


def short_source(source: str) -> str:
    """A file or folder by its name. A Hub id or a URL stays whole."""
    return Path(source).name if Path(source).is_absolute() else source


def default_name(settings: Mapping[str, Any]) -> str:
    """Like "intents.csv on SmolLM2-135M"."""
    task = task_title(settings).rstrip("/").rpartition("/")[2]
    model = Path(settings.get("model") or "").name.removesuffix("-Instruct")
    name = f"{task[:LONGEST_PART]} on {model[:LONGEST_PART]}" if model else task[:LONGEST_PART]
    return "".join(filter(str.isprintable, name))


def variants_of(draft: Draft, config: RunConfig) -> dict[str, RunConfig]:
    """Each run's config, by what sets it apart from the others."""
    with blaming("sweep_values" if draft.sweep_values.strip() else "seeds"):
        return sweep(config, draft.sweep_lists)


def named_configs(store: RunStore, draft: Draft, config: RunConfig) -> dict[str, RunConfig]:
    name = " ".join(draft.name.split())
    if len(name) > LONGEST_NAME or not name.isprintable():
        raise ConfigError({"name": f"can have at most {LONGEST_NAME} characters, all printable"})
    name = name or _unused(store, default_name(settings_of(config)))
    configs = {}
    variants = variants_of(draft, config)
    for number, (variant, varied) in enumerate(variants.items(), start=1):
        full = f"{name}: {variant}" if variant else name
        if len(full) > MAX_NAME_LENGTH:
            full = f"{name}: {number} of {len(variants)}"
        configs[full] = varied
    return configs


def _unused(store: RunStore, name: str) -> str:
    taken = {run.status().name.partition(": ")[0] for run in store.runs()[:RUNS_COMPARED]}
    numbers = count(2)
    candidate = name
    while candidate in taken:
        candidate = f"{name} ({next(numbers)})"
    return candidate
