"""Replies that cost what a warm-started model's will, from one that has not had its warm start. Only for timing.

Untaught replies run to the limit and all differ. Taught ones are as long as the demonstrations, and short ones are
often equal, and then go through the model once.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import fmean

from engine.rollouts.collector import Actor, Request, Response
from engine.task import Task

# Roughly, in the CPU presets: 2 of 24 replies differ at 5 tokens, 2 of 8 at 15, and all at 55.
CHANCE_TO_DIFFER = 0.03  # at each token


def as_if_taught(task: Task, actor_at: Callable[..., Actor], temperature: float, lengths: Sequence[int]) -> Actor:
    sampling, usual_turns = task.config.sampling, task.env.usual_turns
    length = min(sampling.max_completion_length, round(fmean(lengths)))
    tokens = length * min(task.span().horizon or usual_turns, usual_turns)
    distinct = 1 + round((sampling.num_generations - 1) * (1 - (1 - CHANCE_TO_DIFFER) ** tokens))
    act = actor_at(temperature, max_completion_length=length)

    def act_alike(requests: Sequence[Request]) -> Sequence[Response]:
        groups = [list(group) for _, group in groupby(requests, key=lambda each: each.group)]
        return act(  # equal seeds give equal replies
            [each._replace(seed=group[place % distinct].seed) for group in groups for place, each in enumerate(group)]
        )

    return act_alike
