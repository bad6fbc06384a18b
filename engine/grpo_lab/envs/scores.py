"""Checking an outcome's scores, and adding them up."""

import math
from collections.abc import Mapping
from numbers import Real

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply, Scores
from grpo_lab.envs.contract import Layer


def check_scores(declared: Mapping[str, Layer], scores: Scores, reply: Reply) -> None:
    for name, score in scores.items():
        if name not in declared:
            raise InputError(f"The environment scored a layer that it does not declare. Add {name!r} to its layers.")
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise InputError(f"Layer {name} gave {score!r}, not a finite number, for the reply {reply.text[:200]!r}.")


def weighted_total(layers: Mapping[str, float | None], weights: Mapping[str, float]) -> float:
    return sum(weights[name] * float(score) for name, score in layers.items() if score is not None)
