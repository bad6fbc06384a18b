"""Preflight's worker: a scratch run's first steps through the training code, measured. Nothing is kept."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from random import Random
from statistics import fmean

from grpo_lab.core.files import append_record, write_text
from grpo_lab.core.importing import importing
from grpo_lab.diagnosis.preflight import GROUPS, WARM_START_STEPS, Measurements, dry_run_log, measurements_file
from grpo_lab.rollouts.collector import Actor, Request, Response
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training import worker

# Roughly, in the CPU presets: 2 of 24 replies differ at 5 tokens, 2 of 8 at 15, and all at 55.
CHANCE_TO_DIFFER = 0.03  # at each token
TIMING_SECONDS = 4.0
GOOD_REPLIES = 64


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


def dry_run(reporter: Reporter) -> None:
    with importing("torch"):
        from grpo_lab.distributed.launch import leading
        from grpo_lab.evaluation.held_out import evaluation_size
        from grpo_lab.models.devices import total_memory
        from grpo_lab.training import pipeline, setup
        from grpo_lab.training.schedule import Schedule
        from grpo_lab.training.validation import validation_size

    setup.fix_quantization(reporter)
    run, config = reporter.run, reporter.run.config
    with closing(Task(config)) as task:
        base = setup.load_for(reporter, task)
        problems, batches = evaluation_size(task), math.ceil(GROUPS / config.train.prompts_per_step)
        lengths = _good_reply_tokens(task)
        # A warm start that was cut short leaves the replies untrained, so a second step is taken, for the time alone.
        steps = 2 if config.warm_start.steps == WARM_START_STEPS and lengths else 1
        with leading(reporter) as process_group:
            loading_seconds = reporter.seconds_spent
            pipeline.make_start(reporter, task, base, process_group)
            reporter.report("timing")
            cost = pipeline.time_evaluation(reporter, task, base, TIMING_SECONDS) if problems else None
            with pipeline.grpo_stage(reporter, task, base, process_group, Schedule(steps)) as (loop, grpo):
                for batch in range(1, batches):  # first, so that the update's time is not that of a cold start
                    reporter.report("sampling", batch - 1, batches - 1)
                    samples, metrics = grpo.sample(batch, for_update=False)
                    append_record(dry_run_log(run), metrics | grpo.advantages(batch, samples)[1])
                untrained = grpo.actor_at
                grpo.actor_at = lambda temperature: (
                    warm_started_stand_in(task, untrained, temperature, lengths)
                    if loop.step
                    else untrained(temperature)
                )
                loop.train(reporter)
        append_record(dry_run_log(run), run.metrics()[0])

        measurements = Measurements(
            loading_seconds=loading_seconds,
            evaluation_seconds=problems * cost.final if cost else 0.0,
            validation_seconds=validation_size(task, problems) * cost.one_pass if cost else 0.0,
            train_size=task.env.train_size,
            has_demonstrations=_demonstrates(task),
            good_reply_tokens=lengths,
            memory_total_bytes=total_memory(base.device),
        )
    write_text(measurements_file(run), measurements.model_dump_json())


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
    worker.main(Path(sys.argv[1]), dry_run)
