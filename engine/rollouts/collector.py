"""The one rollout collector: problems and an actor in, scored groups out. Free of TRL and torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.envs.contract import Environment, Episode, Outcome, Problem, Prompt, Reply, Scores, weighted_total
from engine.errors import InputError
from engine.seeds import derive_seed


class Request(NamedTuple):
    episode: Episode
    prompt: Prompt
    seed: int


class Response(NamedTuple):
    """A reply and, if a model wrote it, the very ids that it saw and sampled. Only the latter carry loss."""

    reply: Reply
    prompt_ids: Sequence[int] = ()
    completion_ids: Sequence[int] = ()


Actor = Callable[[Sequence[Request]], Sequence[Response]]


class Turn(NamedTuple):
    prompt: Prompt
    response: Response
    outcome: Outcome


@dataclass
class Rollout:
    episode: Episode
    turns: list[Turn] = field(default_factory=list)
    group_layers: Scores = field(default_factory=dict)

    @property
    def layers(self) -> Scores:
        """Each layer summed over the turns where it applies; None if it never did."""
        sums: Scores = dict(self.group_layers)
        for turn in self.turns:
            for name, score in turn.outcome.layers.items():
                earlier = sums.get(name)
                sums[name] = earlier if score is None else score + (earlier or 0.0)
        return sums

    def total(self, weights: Mapping[str, float]) -> float:
        return weighted_total(self.layers, weights)


class Group(NamedTuple):
    problem: Problem
    rollouts: list[Rollout]


def collect(
    env: Environment,
    problems: Sequence[Problem],
    actor: Actor,
    *,
    seed: int,
    samples: int = 1,
    horizon: int | None = 1,
) -> list[Group]:
    """Roll each problem out `samples` times, for `horizon` turns or, if None, to its end.

    All live episodes act as one batch. A turn's seed comes from `seed` and where the turn is, so two
    actors meet the same luck, whether an episode is stepped or played out at once.
    """
    groups = [Group(problem, [Rollout(env.replay(problem)) for _ in range(samples)]) for problem in problems]
    live = [
        (rollout, (seed, number, sample), len(group.problem.history))
        for number, group in enumerate(groups)
        for sample, rollout in enumerate(group.rollouts)
    ]
    turn = 0
    while turn != horizon and (live := [entry for entry in live if not entry[0].episode.done]):
        requests = [
            Request(rollout.episode, rollout.episode.observe(), derive_seed(*place, depth + turn))
            for rollout, place, depth in live
        ]
        for (rollout, *_), request, response in zip(live, requests, actor(requests), strict=True):
            outcome = rollout.episode.step(response.reply)
            _check_scores(env, outcome.layers, response.reply)
            rollout.turns.append(Turn(request.prompt, response, outcome))
        turn += 1
    return groups


def add_group_layers(env: Environment, group: Group) -> None:
    replies = [[turn.response.reply for turn in rollout.turns] for rollout in group.rollouts]
    for name, scores in env.score_group(replies).items():
        for rollout, score, own in zip(group.rollouts, scores, replies, strict=True):
            _check_scores(env, {name: score}, own[-1])
            rollout.group_layers[name] = score


def _check_scores(env: Environment, scores: Scores, reply: Reply) -> None:
    declared = env.layers
    for name, score in scores.items():
        if name not in declared:
            raise InputError(f"The environment scored a layer that it does not declare: {name}.")
        if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
            raise InputError(f"Layer {name} gave {score!r}, not a finite number, for the reply {reply.text!r}.")
