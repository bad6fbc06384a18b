"""Demonstrations for a task that has none: the best of the model's own samples, also known as rejection sampling."""

import json
from collections.abc import Callable
from statistics import fmean

from grpo_lab.config.sections import Decoding
from grpo_lab.core.files import write_text
from grpo_lab.core.seeds import derive_seed
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.collector import Group, collect
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.curriculum import place_in_epochs
from grpo_lab.training.metrics import group_totals

ROWS_AT_ONCE = 128
Scripts = dict[int, list[str]]  # each turn's reply, by the problem's place among the training ones


def best_samples(reporter: Reporter, task: Task, policy: Policy, seconds_left: Callable[[], float] | None) -> Scripts:
    """Sampled once, and kept in the run's folder for a resume."""
    file = reporter.run.best_samples_file
    if not file.exists():
        groups = _sample(reporter, task, policy, seconds_left)
        scripts = _best_of(groups, task.weights)
        write_text(file, json.dumps(scripts))
        found = f"Of {len(groups):,} problems tried, {len(scripts):,} had a sample above the mean reward"
        reporter.record_notes([f"{found}, for the warm start to imitate." if scripts else f"{found}: no warm start."])
    return {int(index): replies for index, replies in json.loads(file.read_bytes()).items()}


def _sample(
    reporter: Reporter, task: Task, policy: Policy, seconds_left: Callable[[], float] | None
) -> dict[int, Group]:
    config, span, size = task.config, task.span(), task.env.train_size
    samples = config.sampling.num_generations
    places = [place_in_epochs(size, config.seed, "best_samples", n) for n in range(min(size, config.warm_start.tries))]
    at_once = max(1, ROWS_AT_ONCE // samples)
    starts = range(0, len(places), at_once)
    actor = model_actor(policy, Decoding.of(config.sampling))
    groups: dict[int, Group] = {}
    for done, start in enumerate(starts):
        reporter.report("sampling", done, 0 if seconds_left else len(starts))
        batch = places[start : start + at_once]
        problems = [span.start_of(task.env.problem("train", index)) for index in batch]
        seed = derive_seed(config.seed, "best_samples", start)
        sampled = collect(task, problems, actor, seed=seed, samples=samples, **span._asdict())
        groups.update(zip(batch, sampled, strict=True))
        if seconds_left and seconds_left() <= 0:
            break
    return groups


def _best_of(groups: dict[int, Group], weights: dict[str, float]) -> Scripts:
    """Each problem's best sample, if it beats the mean of all. One that was cut off would teach a wrong ending."""
    totals = group_totals(list(groups.values()), weights)
    flat = [total for own in totals for total in own]
    if min(flat) == max(flat):
        return {}
    mean = fmean(flat)
    scripts: Scripts = {}
    for (index, group), own in zip(groups.items(), totals, strict=True):
        bar = mean
        for rollout, total in zip(group.rollouts, own, strict=True):
            if total > bar and all(reply.finished for reply in rollout.replies):
                scripts[index], bar = [reply.text for reply in rollout.replies], total
    return scripts
