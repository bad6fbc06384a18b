"""Rewards for completions that are given in a file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.config import RunConfig
from engine.envs.contract import Environment, Reply, Scores, weighted_total
from engine.envs.registry import make_environment
from engine.errors import InputError
from engine.rollouts.collector import collect
from engine.rollouts.scripted import fixed_actor


def score_file(config: RunConfig, path: Path) -> Iterator[dict[str, Any]]:
    env = make_environment(config.env)
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                try:
                    layers = dict.fromkeys(config.rewards) | _score_line(env, line)
                except InputError as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
                yield {"layers": layers, "total": weighted_total(layers, config.rewards)}
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from None


def _score_line(env: Environment, line: str) -> Scores:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error})") from None
    if not isinstance(row, dict) or not isinstance(row.get("completion"), str):
        raise InputError('needs an object with "completion" as text')
    (group,) = collect(env, [env.problem_from_row(row)], fixed_actor(Reply(row["completion"])), seed=0)
    if not group.rollouts[0].turns:
        raise InputError("the episode is already over after this history")
    return group.rollouts[0].layers
