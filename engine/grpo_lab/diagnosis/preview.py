"""What a task looks like before any training: its rows, its exact prompt, and what was checked or left out."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pydantic import BaseModel

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import check_answers, check_sources
from grpo_lab.rollouts.task import Task


class Preview(BaseModel, frozen=True):
    table: list[list[str]] = []  # a header and the first rows, if the task has rows
    options: dict[str, Any] = {}  # with the guesses filled in
    own_layers: dict[str, float] = {}  # from the person's code or options, with their default weights
    notes: list[str] = []
    prompt: str | None = None  # exactly as the model gets it
    prompt_tokens: int = 0


def preview(config: RunConfig) -> Iterator[Preview]:
    """Ever fuller previews, so that the rows show even if the columns turn out to be wrong."""
    check_sources(config)
    with closing(Task(config)) as task:
        env = task.env
        found: dict[str, Any] = {"table": env.table()}
        yield Preview(**found)
        standing = env.standing_layers()
        found["own_layers"] = {name: layer.weight for name, layer in env.layers.items() if name not in standing}
        found["options"] = env.resolved_options().model_dump()
        yield Preview(**found)
        task.prepare(quick=True)
        with closing(env.replay(env.problem("train", 0))) as episode:
            ids = task.encoder.encode_prompt(episode.observe())
        yield Preview(**found, notes=task.notes, prompt=task.encoder.decode_prompt(ids), prompt_tokens=len(ids))
        check_answers(task.config, env)
