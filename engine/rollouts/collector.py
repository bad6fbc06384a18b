"""The one rollout collector: problems and an actor in, scored groups out. Free of TRL and torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from engine.envs.contract import (
    Environment,
    Episode,
    Outcome,
    Problem,
    Prompt,
    Reply,
    Scores,
    check_scores,
    weighted_total,
)
from engine.rewards.sample import Sample
from engine.seeds import derive_seed
from engine.task import Task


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


Watcher = Callable[[Episode, Turn | None], None]


@dataclass
class Rollout:
    turns: list[Turn] = field(default_factory=list)
    group_layers: Scores = field(default_factory=dict)

    @property
    def layers(self) -> Scores:
        """Each layer summed over the turns where it applies; None if it never did."""
        sums: Scores = dict(self.group_layers)
        for turn in self.turns:
            for name, score in turn.outcome.layers.items():
                earlier = sums.get(name)
                sums[name] = earlier if score is None else float(score) + (earlier or 0.0)
        return sums

    def total(self, weights: Mapping[str, float]) -> float:
        return weighted_total(self.layers, weights)


class Group(NamedTuple):
    problem: Problem
    rollouts: list[Rollout]


def collect(
    task: Task,
    problems: Sequence[Problem],
    actor: Actor,
    *,
    seed: int,
    samples: int = 1,
    horizon: int | None = 1,
    watch: Watcher = lambda *_: None,
) -> list[Group]:
    """Roll each problem out `samples` times, for `horizon` turns or, if None, to its end.

    Live episodes act as one batch, in waves if the environment allows only so many. A turn's seed comes
    from `seed` and where the turn is, so two actors meet the same luck, whether an episode is stepped or
    played out at once. `watch` sees each episode at its start and after each turn.
    """
    groups = [Group(problem, [Rollout() for _ in range(samples)]) for problem in problems]
    places = [(number, sample) for number in range(len(groups)) for sample in range(samples)]
    size = task.env.max_live or len(places)
    for start in range(0, len(places), size):
        with ExitStack() as cleanup:
            wave = places[start : start + size]
            live = {place: cleanup.enter_context(closing(task.env.replay(problems[place[0]]))) for place in wave}
            for episode in live.values():
                watch(episode, None)
            step = 0
            while step != horizon and (live := {place: each for place, each in live.items() if not each.done}):
                requests = [
                    Request(each, each.observe(), derive_seed(seed, *place, len(problems[place[0]].history) + step))
                    for place, each in live.items()
                ]
                turns = take_turns(task, requests, actor(requests))
                for ((number, sample), episode), turn in zip(live.items(), turns, strict=True):
                    groups[number].rollouts[sample].turns.append(turn)
                    watch(episode, turn)
                step += 1
    return groups


def take_turns(task: Task, requests: Sequence[Request], responses: Sequence[Response]) -> list[Turn]:
    """Step each episode with its reply, and add the scores of the task's other layers."""
    samples, outcomes = [], []
    for (episode, prompt, _), (reply, _, ids) in zip(requests, responses, strict=True):
        if not ids:
            reply, ids = task.as_the_model_would_have_it(reply, prompt)
        samples.append(Sample(prompt, reply, ids, episode.answer, episode.columns or {}, episode.prompt_was_text))
        outcomes.append(episode.step(reply))
        check_scores(task.env.layers, outcomes[-1].layers, reply)
    return [
        Turn(request.prompt, response, replace(outcome, layers=outcome.layers | scores))
        for request, response, outcome, scores in zip(
            requests, responses, outcomes, task.scorer.score(samples), strict=True
        )
    ]


def add_group_layers(env: Environment, group: Group) -> None:
    replies = [[turn.response.reply for turn in rollout.turns] for rollout in group.rollouts]
    for name, scores in env.score_group(replies).items():
        for rollout, score, own in zip(group.rollouts, scores, replies, strict=True):
            check_scores(env.layers, {name: score}, own[-1])
            rollout.group_layers[name] = score
