"""The one rollout collector: problems and an actor in, scored groups out. Free of TRL and torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Prompt, Reply, Scores
from grpo_lab.core.seeds import derive_seed
from grpo_lab.envs.contract import Environment, Episode, Outcome, Problem, ScriptedPolicy
from grpo_lab.envs.scores import check_scores, weighted_total
from grpo_lab.rewards.sample import Sample
from grpo_lab.rollouts.task import Task

MAX_LIVE_EPISODES = 256  # of several turns, whose keys and values a model keeps between them


class Request(NamedTuple):
    episode: Episode
    prompt: Prompt
    seed: int
    earlier: Sequence[Reply] = ()  # all of the episode's replies so far
    scratch: dict[str, Any] | None = None  # the actor's own, for as long as these episodes go on
    group: int = 0


class Response(NamedTuple):
    """A reply and, if a model wrote it, the very ids that it saw and sampled. Only the latter carry loss."""

    reply: Reply
    prompt_ids: Sequence[int] = ()
    completion_ids: Sequence[int] = ()
    temperature: float = 1.0
    no_room: str | None = None  # instead of a reply: why the prompt does not fit the model's context
    logprobs: Sequence[float] = ()  # from a sampler whose probabilities may differ from the trainer's


Actor = Callable[[Sequence[Request]], Sequence[Response]]


def scripted_actor(policy: ScriptedPolicy) -> Actor:
    return lambda requests: [Response(Reply(policy(each.episode, Random(each.seed)))) for each in requests]


def fixed_actor(reply: Reply) -> Actor:
    return lambda requests: [Response(reply)] * len(requests)


class Turn(NamedTuple):
    prompt: Prompt
    response: Response
    outcome: Outcome


Watcher = Callable[[Episode, Turn | None], None]


@dataclass
class Rollout:
    turns: list[Turn] = field(default_factory=list)
    group_layers: Scores = field(default_factory=dict)
    discount: float = 1.0
    outgrew_context: bool = False
    task: str | None = None

    @property
    def layers(self) -> Scores:
        """Each layer's discounted sum over the turns where it applies; None if it never did."""
        sums: Scores = dict(self.group_layers)
        for number, turn in enumerate(self.turns):
            for name, score in turn.outcome.layers.items():
                earlier = sums.get(name)
                sums[name] = earlier if score is None else self.discount**number * float(score) + (earlier or 0.0)
        return sums

    @property
    def replies(self) -> list[Reply]:
        return [turn.response.reply for turn in self.turns]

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
    discount: float = 1.0,
    watch: Watcher = lambda *_: None,
) -> list[Group]:
    """Roll each problem out `samples` times, for `horizon` turns or, if None, to its end.

    Live episodes act as one batch, in waves if the environment allows only so many. A turn's seed comes
    from `seed` and where the turn is, so two actors meet the same seeds, whether an episode is stepped or
    played out at once. `watch` sees each episode at its start and after each turn.
    """
    groups = []
    for problem in problems:
        groups.append(Group(problem, [Rollout(discount=discount) for _ in range(samples)]))
    places = [(number, sample) for number in range(len(groups)) for sample in range(samples)]
    size = min(task.env.max_live or len(places), len(places) if horizon == 1 else MAX_LIVE_EPISODES)
    for start in range(0, len(places), size):
        with ExitStack() as cleanup:
            wave = []
            for number, sample in places[start : start + size]:
                problem, rollouts = groups[number]
                episode = cleanup.enter_context(closing(task.env.replay(problem)))
                rollouts[sample].task = episode.task
                wave.append(_Live(episode, rollouts[sample], list(problem.history), (seed, number, sample)))
                watch(episode, None)
            _play(task, wave, actor, horizon, watch)
    return groups


class _Live(NamedTuple):
    episode: Episode
    rollout: Rollout
    replies: list[Reply]
    place: tuple[int, ...]


def _play(task: Task, live: list[_Live], actor: Actor, horizon: int | None, watch: Watcher) -> None:
    scratch: dict[str, Any] | None = None if horizon == 1 else {}
    step = 0
    while step != horizon:
        live = [each for each in live if not each.episode.done]
        if not live:
            return
        requests = [
            Request(episode, episode.observe(), derive_seed(*place, len(replies)), tuple(replies), scratch, place[1])
            for episode, _, replies, place in live
        ]
        responses = actor(requests)
        for each, response in zip(live, responses, strict=True):
            if response.no_room and not step:
                raise InputError(response.no_room)
            each.rollout.outgrew_context = bool(response.no_room)
        going_on = [place for place, response in enumerate(responses) if not response.no_room]
        live = [live[place] for place in going_on]
        turns = take_turns(task, [requests[place] for place in going_on], [responses[place] for place in going_on])
        for each, turn in zip(live, turns, strict=True):
            each.rollout.turns.append(turn)
            each.replies.append(turn.response.reply)
            watch(each.episode, turn)
        step += 1


def take_turns(task: Task, requests: Sequence[Request], responses: Sequence[Response]) -> list[Turn]:
    """Step each episode with its reply, and add the scores of the task's other layers."""
    samples, outcomes = [], []
    for (episode, prompt, *_, group), (reply, _, ids, *_) in zip(requests, responses, strict=True):
        if not ids:
            reply, ids = task.complete_scripted_reply(reply, prompt)
        sample = Sample(
            prompt,
            reply,
            ids,
            answer=episode.answer,
            columns=episode.columns or {},
            prompt_was_text=task.env.prompt_was_text(episode),
            group=group,
            choices=episode.choices,
            tools=task.tools_of(prompt),
            parsed_reply=task.parse(reply, prompt) if task.scorer.sandboxes else None,
        )
        samples.append(sample)
        outcomes.append(episode.step(reply))
        check_scores(task.env.layers, outcomes[-1].layers, reply)
    other_scores = task.scorer.score(samples) if samples else []
    turns = []
    for request, response, outcome, scores in zip(requests, responses, outcomes, other_scores, strict=True):
        turns.append(Turn(request.prompt, response, replace(outcome, layers=outcome.layers | scores)))
    return turns


def add_group_layers(env: Environment, group: Group) -> None:
    replies = [rollout.replies for rollout in group.rollouts]
    for name, scores in env.score_group(replies).items():
        for rollout, score, own in zip(group.rollouts, scores, replies, strict=True):
            check_scores(env.layers, {name: score}, own[-1])
            rollout.group_layers[name] = score
