"""A scored group as plain data, for the rollouts log and the bench."""

import zlib
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from grpo_lab.core.messages import images_of, prompt_text
from grpo_lab.rollouts.collector import Group, Turn


def reply_hash(text: str) -> int:
    """Lets a log of numbers say that two steps had the same reply."""
    return zlib.crc32(text.encode(errors="replace"))


def observation(turn: Turn, earlier: Turn) -> str:
    """What the model saw at a later turn: its prompt, from the first line that is new."""
    before, now = (prompt_text(each.prompt) for each in (earlier, turn))
    said = f"{before}\n\n{earlier.response.reply.text}"
    same_lines = takewhile(lambda pair: pair[0] == pair[1], zip(before.split("\n"), now.split("\n"), strict=False))
    known = len(said) if now.startswith(said) else sum(len(line) + 1 for line, _ in same_lines)
    return now[known:].strip()


def _turn_record(turn: Turn, earlier: Turn | None) -> dict[str, Any]:
    reply = turn.response.reply
    record = {"text": reply.text, "token_count": reply.token_count, "finished": reply.finished}
    return record | {"observation": observation(turn, earlier)} if earlier else record


def group_record(group: Group, group_advantages: list[float], weights: Mapping[str, float]) -> dict[str, Any]:
    first = group.rollouts[0]
    extras = {"task": first.task, "images": [image.thumbnail() for image in images_of(first.turns[0].prompt)]}
    return {name: value for name, value in extras.items() if value} | {
        "seed": group.problem.seed,
        "history": [reply.text for reply in group.problem.history],
        "prompt": prompt_text(first.turns[0].prompt),
        "rollouts": [
            {
                "replies": list(map(_turn_record, rollout.turns, [None, *rollout.turns])),
                "layers": rollout.layers,
                "total": rollout.total(weights),
                "advantage": advantage,
            }
            for rollout, advantage in zip(group.rollouts, group_advantages, strict=True)
        ],
    }
