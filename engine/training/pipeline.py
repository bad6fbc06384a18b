"""A whole run, top to bottom: load, warm start, GRPO, evaluate. Each part is skipped if already done."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from engine.backends.launch import leading
from engine.backends.team import Team
from engine.errors import InputError
from engine.evaluation.comparison import Comparison
from engine.evaluation.evaluate import evaluate
from engine.evaluation.held_out import evaluation_size
from engine.models.all_weights import save_weights
from engine.models.decoding import Decoding
from engine.models.policy import Policy
from engine.rollouts.model_actor import model_actor
from engine.runs.choices import choose
from engine.runs.files import atomically, rewind_log
from engine.task import Task
from engine.training import budget, trainers
from engine.training.actors import Actors
from engine.training.batches import BatchSource
from engine.training.curriculum import Curriculum, stage_plan
from engine.training.memory_plan import plan_memory
from engine.training.reporter import Reporter
from engine.training.schedule import Schedule
from engine.training.setup import fix_quantization, load_for
from engine.training.stage import run_stage
from engine.training.trainer import GrpoTrainer
from engine.training.validation import Validator, validation_size
from engine.training.warm_start import WarmStartTrainer


def train_run(reporter: Reporter) -> None:
    fix_quantization(reporter)
    run, config = reporter.run, reporter.run.config
    if reason := config.train.why_clip_is_wrong():
        reporter.record_notes([f"train.epsilon_high: {reason}"])
    with closing(Task(config)) as task:
        base = load_for(reporter, task)
        if run.final_adapter.exists():
            problems, _ = _fit_evaluation(reporter, task, base)
        else:
            with leading(reporter) as team:
                if not run.start_adapter.exists():
                    make_start(reporter, task, base, team)
                problems, cost = _fit_evaluation(reporter, task, base)
                _run_grpo(reporter, task, base, team, problems, cost)
        if problems:
            reporter.report("evaluating")
            evaluate(
                Comparison(run, config, most_problems=problems),
                partial(trainers.policy_of, base),
                partial(reporter.report, "evaluating"),
                task,
            )


def make_start(reporter: Reporter, task: Task, base: Policy, team: Team) -> None:
    run, settings = reporter.run, reporter.run.config.warm_start
    policy = trainers.first_policy(run, base, team)
    if settings.steps:
        schedule = Schedule(settings.steps, budget.seconds_left(reporter, budget.WARM_START_SHARE))
        plan = plan_memory(policy, task, settings.batch_size // team.size, samples=1)
        with trainers.with_followers(team, trainers.Orders("warm_start", plan, schedule.steps)):
            trainer = WarmStartTrainer(run, policy, task, plan, schedule, team)
            run_stage(trainer, "warm_start", reporter)
            if schedule.steps < schedule.most_steps:
                reporter.record_notes([f"The time budget cut the warm start to {schedule.steps:,} steps."])
            _keep(policy, run.start_adapter, trainer.save_model)
    else:  # the base itself needs no copy
        _keep(policy, run.start_adapter, None if policy is base else partial(save_weights, policy))
    shutil.rmtree(run.checkpoint_folder("warm_start"), ignore_errors=True)


@contextmanager
def grpo_stage(
    reporter: Reporter, task: Task, base: Policy, team: Team, schedule: Schedule
) -> Iterator[tuple[GrpoTrainer, BatchSource]]:
    run, config = reporter.run, reporter.run.config
    actors = Actors(trainers.grpo_policy(run, base, team), config.sampling, team)
    prompts = (config.train.prompts_per_update or config.train.prompts_per_step) // team.size
    plan = plan_memory(actors.policy, task, prompts, config.sampling.num_generations)
    checkpointing = ", gradient checkpointing" if plan.gradient_checkpointing else ""
    share = f"{plan.prompts_per_micro_batch} of {plan.micro_batches * plan.prompts_per_micro_batch}"
    reporter.record_setup({"batches": f"{share} prompts at a time{checkpointing}"})
    if config.backend.trainer == "unsloth":  # which has its own
        plan = plan._replace(gradient_checkpointing=False)
    rewind_log(run.rollouts_log, run.saved_step())
    orders = trainers.Orders("grpo", plan, schedule.steps)
    with closing(Curriculum(run, task, schedule)) as curriculum, trainers.with_followers(team, orders):
        source = BatchSource(run, curriculum, actors.at)
        yield trainers.grpo_trainer(run, base, actors, source, plan, schedule), source


def time_evaluation(reporter: Reporter, task: Task, base: Policy, seconds: float) -> budget.EvaluationCost:
    decoding = Decoding.of(task.config.sampling, task.config.eval.greedy)
    start = trainers.policy_of(base, choose(reporter.run, "start"))
    return budget.time_evaluation(task, model_actor(base, decoding), model_actor(start, decoding), seconds)


def _fit_evaluation(reporter: Reporter, task: Task, base: Policy) -> tuple[int, budget.EvaluationCost]:
    """How many problems to evaluate on and, if there is a time budget, what each costs."""
    wanted, minutes = evaluation_size(task), task.config.train.max_minutes
    if not (wanted and minutes):
        return wanted, budget.EvaluationCost(0, 0)
    reporter.report("timing")
    cost = time_evaluation(reporter, task, base, 60 * minutes * budget.TIMING_SHARE)
    problems = min(wanted, budget.affordable_problems(cost, minutes))
    if problems < wanted:
        reporter.record_notes(["The time budget leaves room to evaluate on only some of the held-out problems."])
    return problems, cost


def _run_grpo(
    reporter: Reporter, task: Task, base: Policy, team: Team, problems: int, cost: budget.EvaluationCost
) -> None:
    run, train = reporter.run, task.config.train
    validated = validation_size(task, problems)
    validation_seconds = validated * cost.one_pass * (1 + task.config.raises_difficulty)
    reserved = budget.MARGIN * (problems * cost.final + validation_seconds)
    if task.config.raises_difficulty and not validated:
        raise InputError("curriculum.threshold: too few rows are held out for validation. Raise env.test_fraction.")
    schedule = Schedule(
        train.steps(task.env.train_size),
        budget.seconds_left(reporter, reserved=reserved),
        overhead=validation_seconds / train.eval_steps if validated else 0.0,
        stages=stage_plan(task),
    )
    with grpo_stage(reporter, task, base, team, schedule) as (trainer, source):
        if validated:
            trainer.validator = Validator(run, task, source, validated)
        run_stage(trainer, "grpo", reporter)
        _keep(trainer.policy, run.final_adapter, trainer.save_model)


def _keep(policy: Policy, target: Path, save: Callable[[Path], None] | None) -> None:
    with atomically(target) as folder:
        if save:
            save(folder)
        policy.encoder.save(folder)
