"""A scored group as plain data, for the rollouts log and the bench."""

import zlib
from collections.abc import Mapping
from typing import Any

from engine.envs.contract import prompt_text
from engine.rollouts.collector import Group


def reply_hash(text: str) -> int:
    """Lets a log of numbers say that two steps had the same reply."""
    return zlib.crc32(text.encode(errors="replace"))


def group_record(group: Group, gains: list[float], weights: Mapping[str, float]) -> dict[str, Any]:
    return {
        "seed": group.problem.seed,
        "history": [reply.text for reply in group.problem.history],
        "prompt": prompt_text(group.rollouts[0].turns[0].prompt),
        "rollouts": [
            {
                "replies": [vars(turn.response.reply) for turn in rollout.turns],
                "layers": rollout.layers,
                "total": rollout.total(weights),
                "advantage": gain,
            }
            for rollout, gain in zip(group.rollouts, gains, strict=True)
        ],
    }
