"""Sampling a few groups without training on them, and telling whether one such sample is better than another."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from grpo_lab.core.messages import Reply
from grpo_lab.diagnosis.findings import NO_SIGNAL_SHARE
from grpo_lab.diagnosis.trials import Shares, Symptom
from grpo_lab.envs.contract import Problem
from grpo_lab.evaluation.statistics import difference
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.collector import Actor, Group, Request, Response, add_group_layers, collect
from grpo_lab.rollouts.task import Task
from grpo_lab.training.curriculum import Lesson
from grpo_lab.training.metrics import policy_metrics
from grpo_lab.training.sft import Sft

LEAST_CHANCE_GAINED = 0.05


class Probe(NamedTuple):
    """Each list has a value for each problem."""

    reward: list[float]
    signal: list[float]
    cut_off: list[float]
    parsed: list[float]
    seconds: float
    chance: Sequence[float] = ()  # see `right_reply_chances`

    def shares(self) -> Shares:
        return Shares(**{name: fmean(getattr(self, name)) for name in Shares.model_fields if getattr(self, name)})


def sample_groups(
    lesson: Lesson, problems: Sequence[Problem], actor: Actor, samples: int, seed: int = 0
) -> list[Group]:
    starts = [lesson.span.start_of(problem) for problem in problems]
    groups = collect(lesson.task, starts, actor, seed=seed, samples=samples, **lesson.span._asdict())
    for group in groups:
        add_group_layers(lesson.task.env, group)
    return groups


def probe(lesson: Lesson, problems: Sequence[Problem], actor: Actor, samples: int, seed: int = 0) -> Probe:
    began = time.perf_counter()
    groups = sample_groups(lesson, problems, actor, samples, seed)
    metrics = [policy_metrics([group], lesson.weights) for group in groups]
    return Probe(
        reward=[each["reward"] for each in metrics],
        signal=[1 - each["frac_reward_zero_std"] for each in metrics],
        cut_off=[each["completions/clipped_ratio"] for each in metrics],
        parsed=[each["completions/parsed_ratio"] for each in metrics],
        seconds=time.perf_counter() - began,
    )


@torch.no_grad()
def right_reply_chances(policy: Policy, task: Task, problems: Sequence[Problem], temperature: float) -> list[float]:
    """That a group holds each problem's demonstration. Unlike a count of samples, it shows a small gain exactly."""
    teacher, config = Sft(task.config, policy, 1, task), task.config
    demonstrations = [rows for rows in map(teacher.demonstrate, problems) if len(rows) == 1]
    chances = []
    for start in range(0, len(demonstrations), config.warm_start.batch_size):
        rows = [row for (row,) in demonstrations[start : start + config.warm_start.batch_size]]
        prompts, replies = [row.prompt_ids for row in rows], [row.completion_ids for row in rows]
        logprobs, _ = completion_logprobs(policy, prompts, replies, temperature)
        chances += (1 - (1 - logprobs.sum(dim=1).exp()) ** config.sampling.num_generations).tolist()
    return chances


def demonstrating_actor(task: Task) -> Actor:
    """Gives each demonstration as a model would that had learnt it. Where there is none, its reply is empty."""

    def respond(request: Request) -> Response:
        text = task.env.demonstration(request.episode) or ""
        prompt_ids = task.encoder.encode_prompt(request.prompt, request.earlier)
        ids = task.encoder.encode_reply(text, task.encoder.opening(request.prompt, prompt_ids))
        fits = len(ids) <= task.config.sampling.max_completion_length
        return Response(Reply(text, len(ids), fits).after(request.prompt), prompt_ids, ids)

    return lambda requests: [respond(request) for request in requests]


def relieved(before: Probe, after: Probe, paired: bool) -> list[Symptom]:
    """A change counts if its 95% interval leaves out 0."""

    def change(name: str) -> int:
        return difference(getattr(after, name), getattr(before, name), paired).direction

    if change("reward") < 0:
        return []
    symptoms: list[Symptom] = []
    is_likelier = False
    if len(after.chance) > 1:
        is_likelier = change("chance") > 0 and fmean(after.chance) - fmean(before.chance) >= LEAST_CHANCE_GAINED
    if change("signal") > 0 or change("reward") > 0 or is_likelier:
        symptoms.append("no_signal")
    # Replies that end, and still all earn the same, only cost more.
    can_learn = bool(symptoms) or fmean(after.signal) > 1 - NO_SIGNAL_SHARE
    if change("cut_off") < 0 and can_learn:
        symptoms.append("truncation")
    if change("parsed") > 0:
        symptoms.append("unparsed")
    return symptoms
