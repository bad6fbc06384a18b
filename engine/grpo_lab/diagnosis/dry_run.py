"""Preflight's worker: a scratch run's first steps through the training code, measured. Nothing is kept."""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any

from grpo_lab.config.sections import Decoding
from grpo_lab.core.files import append_record, write_text
from grpo_lab.core.importing import importing
from grpo_lab.diagnosis.preflight import (
    GROUPS,
    MEASURE_ONLY,
    Measurements,
    dry_run_log,
    is_before_warm_start,
    measurements_file,
    reply_findings,
)
from grpo_lab.diagnosis.trials import SYMPTOMS, Symptom
from grpo_lab.rollouts.collector import Actor, Request, Response
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.log_tail import read_columns
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training import worker

if TYPE_CHECKING:
    from grpo_lab.distributed.process_group import ProcessGroup
    from grpo_lab.models.policy import Policy

# Roughly, in the CPU presets: 2 of 24 replies differ at 5 tokens, 2 of 8 at 15, and all at 55.
CHANCE_TO_DIFFER = 0.03  # at each token
TIMING_SECONDS = 4.0
GOOD_REPLIES = 64
SAMPLING_SHARE = 0.5  # of a step's time, roughly


def warm_started_stand_in(
    task: Task, actor_at: Callable[..., Actor], temperature: float, lengths: Sequence[int]
) -> Actor:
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


def dry_run(reporter: Reporter, tries_remedies: bool = True) -> None:
    with importing("torch"):
        from grpo_lab.distributed.launch import leading
        from grpo_lab.evaluation.held_out import evaluation_size
        from grpo_lab.models.devices import total_memory
        from grpo_lab.training import pipeline, setup
        from grpo_lab.training.budget import EvaluationCost
        from grpo_lab.training.validation import validation_size

    setup.fix_quantization(reporter)
    run, config = reporter.run, reporter.run.config
    with closing(Task(config)) as task:
        base = setup.load_for(reporter, task)
        has_grpo = config.train.max_steps != 0
        problems, lengths = evaluation_size(task), _good_reply_tokens(task)
        with leading(reporter) as process_group:
            loading_seconds = reporter.seconds_spent
            pipeline.make_start(reporter, task, base, process_group)
            start_seconds = reporter.seconds_spent - loading_seconds
            reporter.report("timing")
            cost = pipeline.time_evaluation(reporter, task, base, TIMING_SECONDS) if problems else EvaluationCost(0, 0)
            if has_grpo:
                sampling_seconds = _take_grpo_steps(reporter, task, base, process_group, lengths)
            else:
                sampling_seconds = _look_at_what_is_imitated(reporter, task, base)

        log, best_samples = read_columns(dry_run_log(run)), run.best_samples_file
        measured = Measurements(
            loading_seconds=loading_seconds,
            start_seconds=start_seconds,
            sampling_seconds=sampling_seconds,
            evaluation_seconds=problems * (cost.final if has_grpo else cost.without_grpo),
            validation_seconds=validation_size(task, problems) * cost.one_pass if has_grpo else 0.0,
            train_size=task.env.train_size,
            has_demonstrations=_demonstrates(task),
            good_reply_tokens=lengths,
            best_samples=len(json.loads(best_samples.read_bytes())) if best_samples.exists() else None,
            has_seen_signal=log.mean("frac_reward_zero_std") < 1,
            gpu_memory_bytes=run.status().progress.gpu_memory_bytes,
            memory_total_bytes=total_memory(base.device),
        )
        if tries_remedies:
            _try_remedies(reporter, task, base, measured)
    write_text(measurements_file(run), measured.model_dump_json())


def _take_grpo_steps(
    reporter: Reporter, task: Task, base: "Policy", process_group: "ProcessGroup", lengths: Sequence[int]
) -> float:
    """Returns about how long its groups took to sample."""
    from grpo_lab.training import pipeline
    from grpo_lab.training.schedule import Schedule

    run, config = reporter.run, reporter.run.config
    batches = math.ceil(GROUPS / config.train.prompts_per_step)
    # A warm start that was cut short leaves the replies untrained, so a second step is taken, for the time alone.
    will_be_taught = is_before_warm_start(config) and config.warm_start.source == "demonstrations"
    steps = 2 if will_be_taught and lengths else 1
    with pipeline.grpo_stage(reporter, task, base, process_group, Schedule(steps)) as (loop, grpo):
        began = time.perf_counter()
        for batch in range(1, batches):  # first, so that the update's time is not that of a cold start
            reporter.report("sampling", batch - 1, batches - 1)
            samples, metrics = grpo.sample(batch, for_update=False)
            append_record(dry_run_log(run), metrics | grpo.advantages(batch, samples)[1])
        seconds = time.perf_counter() - began
        untrained = grpo.actor_at

        def actor_at(temperature: float) -> Actor:
            return warm_started_stand_in(task, untrained, temperature, lengths) if loop.step else untrained(temperature)

        grpo.actor_at = actor_at
        loop.train(reporter)
    first = run.metrics()[0]
    append_record(dry_run_log(run), first)
    batch_seconds = seconds / (batches - 1) if batches > 1 else SAMPLING_SHARE * first["step_time"]
    return batch_seconds * GROUPS / config.train.prompts_per_step


def _look_at_what_is_imitated(reporter: Reporter, task: Task, base: "Policy") -> float:
    """For a run with no GRPO: scores the demonstrations, or samples like those that the best are taken from."""
    from grpo_lab.diagnosis.probe import demonstrating_actor, sample_groups
    from grpo_lab.rollouts.model_actor import model_actor
    from grpo_lab.training import pipeline
    from grpo_lab.training.curriculum import Lesson, problems_for_step
    from grpo_lab.training.metrics import policy_metrics

    reporter.report("sampling")
    config, env, began = task.config, task.env, time.perf_counter()
    pool, actor, samples = env.demonstrated(), demonstrating_actor(task), 2
    if config.warm_start.source == "best_samples":
        actor = model_actor(pipeline.start_policy(reporter.run, base), Decoding.of(config.sampling))
        pool, samples = range(env.train_size), config.sampling.num_generations
    lesson = Lesson(task, task.weights, task.span(), config.sampling.temperature)
    for group in sample_groups(lesson, problems_for_step(env, pool, config.seed, "look", 0, GROUPS), actor, samples):
        append_record(dry_run_log(reporter.run), policy_metrics([group], task.weights))
    return time.perf_counter() - began


def _try_remedies(reporter: Reporter, task: Task, base: "Policy", measured: Measurements) -> None:
    run = reporter.run
    settled: dict[str, Any] = {}
    symptoms: list[Symptom] = []
    for finding in reply_findings(run.config, read_columns(dry_run_log(run)), measured):
        settled |= finding.changes
        if not finding.changes:
            symptoms += [symptom for symptom in SYMPTOMS if symptom == finding.key]
    if symptoms:
        from grpo_lab.diagnosis.remedies import try_remedies

        reporter.report("remedies")
        measured.trials = try_remedies(run, task, base, measured, symptoms, settled)


def _demonstrates(task: Task) -> bool:
    if not (demonstrated := task.env.demonstrated()):
        return False
    with closing(task.env.replay(task.env.problem("train", demonstrated[0]))) as episode:
        return task.env.demonstration(episode) is not None


def _good_reply_tokens(task: Task) -> list[int]:
    """The lengths of demonstrations or, failing those, of the oracle's replies."""
    env, lengths = task.env, []
    oracle = env.scripted_policies().get("oracle", lambda *_: None)
    for index in range(min(GOOD_REPLIES, env.train_size)):
        with closing(env.replay(env.problem("train", index))) as episode:
            text = env.demonstration(episode) or oracle(episode, Random(0))
        if text:
            lengths.append(len(task.encoder.encode_reply(text)))
    return lengths


if __name__ == "__main__":
    worker.main(Path(sys.argv[1]), partial(dry_run, tries_remedies=MEASURE_ONLY not in sys.argv))
