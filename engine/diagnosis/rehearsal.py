"""Preflight's worker: a scratch run's first steps through the training code, measured. Nothing is kept."""

import math
import sys
from contextlib import closing
from pathlib import Path
from random import Random

from engine.diagnosis.as_if_taught import as_if_taught
from engine.diagnosis.preflight import GROUPS, WARM_START_STEPS, Measurements, measurements_file, rehearsal_log
from engine.importing import importing
from engine.runs.files import append_record, write_text
from engine.task import Task
from engine.training import worker
from engine.training.reporter import Reporter

TIMING_SECONDS = 4.0
GOOD_REPLIES = 64


def rehearse(reporter: Reporter) -> None:
    with importing("torch"):
        from engine.backends.launch import leading
        from engine.evaluation.held_out import evaluation_size
        from engine.models.devices import total_memory
        from engine.training import pipeline, setup
        from engine.training.schedule import Schedule
        from engine.training.validation import validation_size

    setup.fix_quantization(reporter)
    run, config = reporter.run, reporter.run.config
    with closing(Task(config)) as task:
        base = setup.load_for(reporter, task)
        problems, batches = evaluation_size(task), math.ceil(GROUPS / config.train.prompts_per_step)
        lengths = _good_reply_tokens(task)
        # A warm start that was cut short leaves the replies untaught, so a second step is taken, for the time alone.
        steps = 2 if config.warm_start.steps == WARM_START_STEPS and lengths else 1
        with leading(reporter) as team:
            loading_seconds = reporter.seconds_spent
            pipeline.make_start(reporter, task, base, team)
            reporter.report("timing")
            cost = pipeline.time_evaluation(reporter, task, base, TIMING_SECONDS) if problems else None
            with pipeline.grpo_stage(reporter, task, base, team, Schedule(steps)) as (loop, grpo):
                for batch in range(1, batches):  # first, so that the update's time is not that of a cold start
                    reporter.report("sampling", batch - 1, batches - 1)
                    samples, metrics = grpo.sample(batch, for_update=False)
                    append_record(rehearsal_log(run), metrics | grpo.advantages(batch, samples)[1])
                untaught = grpo.actor_at
                grpo.actor_at = lambda temperature: (
                    as_if_taught(task, untaught, temperature, lengths) if loop.step else untaught(temperature)
                )
                loop.train(reporter)
        append_record(rehearsal_log(run), run.metrics()[0])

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
    worker.main(Path(sys.argv[1]), rehearse)
