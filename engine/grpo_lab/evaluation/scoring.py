"""Rewards for completions that are given in a file."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import Episode
from grpo_lab.envs.scores import weighted_total
from grpo_lab.rollouts.collector import Request, Response, take_turns
from grpo_lab.rollouts.task import Task

BATCH = 64


def score_file(task: Task, path: Path) -> Iterator[dict[str, Any]]:
    lines = _numbered_lines(path)
    while batch := list(islice(lines, 1 if task.env.whole_episodes else BATCH)):  # a server may allow one episode
        with ExitStack() as cleanup:
            requests, responses = [], []
            for number, line in batch:
                try:
                    episode, reply = _read_line(task, line, cleanup)
                except InputError as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
                requests.append(Request(episode, episode.observe(), 0, group=number))
                responses.append(Response(reply))
            try:
                turns = take_turns(task, requests, responses)
            except InputError as error:
                raise InputError(f"{path}, lines {batch[0][0]} to {batch[-1][0]}: {error}") from None
        for turn in turns:
            layers = dict.fromkeys(task.weights) | turn.outcome.layers
            yield {"layers": layers, "total": weighted_total(layers, task.weights)}


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            yield from ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from None


def _read_line(task: Task, line: str, cleanup: ExitStack) -> tuple[Episode, Reply]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error})") from None
    if not isinstance(row, dict) or not isinstance(row.get("completion"), str):
        raise InputError('needs an object with "completion" as text')
    episode = cleanup.enter_context(closing(task.env.episode_from_row(row)))
    if episode.done:
        raise InputError("the episode is already over after this history")
    return episode, Reply(row["completion"])
