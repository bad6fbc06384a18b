"""A whole run, top to bottom: load, warm start, GRPO, evaluate. Each part is skipped if already done."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from grpo_lab.config.backends import chosen_sampler
from grpo_lab.config.sections import BEST_SAMPLE_EPOCHS, Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import atomically, rewind_log
from grpo_lab.distributed.launch import leading
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.evaluation.comparison import Comparison
from grpo_lab.evaluation.evaluate import evaluate
from grpo_lab.evaluation.held_out import evaluation_size
from grpo_lab.models.adapters import with_adapter, with_new_adapter
from grpo_lab.models.all_weights import load_like, save_weights, with_all_weights
from grpo_lab.models.download import local_folder
from grpo_lab.models.loading import load_for_run
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.model_actor import Actors, model_actor
from grpo_lab.rollouts.task import Task
from grpo_lab.rollouts.unsloth_policy import UnslothSampler, load_with_unsloth
from grpo_lab.rollouts.vllm_sampler import attach_vllm
from grpo_lab.runs.choices import ModelChoice, choose
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run, TrainingPhase
from grpo_lab.training import budget
from grpo_lab.training.best_samples import Scripts, best_samples
from grpo_lab.training.curriculum import Curriculum, stage_plan
from grpo_lab.training.early_stops import grpo_stop, warm_start_stop
from grpo_lab.training.grpo import Grpo
from grpo_lab.training.loop import Loop
from grpo_lab.training.memory_plan import MemoryPlan, plan_memory
from grpo_lab.training.schedule import OpenEndedSchedule, Schedule
from grpo_lab.training.setup import fix_quantization, load_for
from grpo_lab.training.sft import Sft
from grpo_lab.training.validation import LossValidator, RewardValidator, validation_size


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
            with leading(reporter) as process_group:
                if not run.start_adapter.exists():
                    make_start(reporter, task, base, process_group)
                problems, cost = _fit_evaluation(reporter, task, base)
                _run_grpo(reporter, task, base, process_group, problems, cost)
        if problems:
            reporter.report("evaluating")
            evaluate(
                Comparison(run, config, most_problems=problems),
                partial(_policy_of, base),
                partial(reporter.report, "evaluating"),
                task,
            )


def follow_run(run: Run, process_group: ProcessGroup) -> None:
    """In a process other than the leader's: join each stage that it announces."""
    base = load_for_run(run)
    while True:
        stage, plan, steps = process_group.listen()
        if stage == "grpo":
            policy = _grpo_policy(run, base, process_group)
            loop, _ = _grpo_loop(run, base, policy, plan, Schedule(steps), process_group, None)
        else:
            policy = _first_policy(run, base, process_group)
            sft = Sft(run.config, policy, plan.micro_batches * process_group.size, None)
            loop = Loop(run, sft, plan, Schedule(steps), process_group)
        loop.follow()
        process_group.services.clear()


def make_start(reporter: Reporter, task: Task, base: Policy, process_group: ProcessGroup) -> None:
    run, settings = reporter.run, reporter.run.config.warm_start
    policy = _first_policy(run, base, process_group)
    steps, scripts = settings.steps, None
    if steps and settings.source == "best_samples":
        seconds_left = budget.seconds_left(reporter, settings.time_share * budget.SAMPLING_SHARE)
        scripts = best_samples(reporter, task, policy, seconds_left)
        steps = min(steps, math.ceil(BEST_SAMPLE_EPOCHS * len(scripts) / settings.batch_size))
    if steps:
        _run_warm_start(reporter, task, policy, process_group, steps, scripts)
    else:  # the base itself needs no copy
        _keep(policy, run.start_adapter, None if policy is base else partial(save_weights, policy))
    shutil.rmtree(run.checkpoint_folder("warm_start"), ignore_errors=True)


def _run_warm_start(
    reporter: Reporter, task: Task, policy: Policy, process_group: ProcessGroup, steps: int, scripts: Scripts | None
) -> None:
    run, settings = reporter.run, reporter.run.config.warm_start
    kind = OpenEndedSchedule if settings.patience else Schedule
    schedule = kind(steps, budget.seconds_left(reporter, settings.time_share))
    plan = plan_memory(policy, task, settings.batch_size // process_group.size, samples=1)
    with _with_followers(process_group, "warm_start", plan, schedule):
        sft = Sft(run.config, policy, plan.micro_batches * process_group.size, task, scripts)
        loop = Loop(run, sft, plan, schedule, process_group)
        validator = LossValidator(run, task, sft) if settings.eval_steps else None
        loop.train(reporter, validator, partial(warm_start_stop, run))
        if schedule.steps < schedule.most_steps:
            reporter.record_early_end(f"The time budget cut the warm start to {schedule.steps:,} steps.")
        _keep(policy, run.start_adapter, loop.checkpoints.save_weights)


@contextmanager
def grpo_stage(
    reporter: Reporter, task: Task, base: Policy, process_group: ProcessGroup, schedule: Schedule
) -> Iterator[tuple[Loop, Grpo]]:
    run, config = reporter.run, reporter.run.config
    policy = _grpo_policy(run, base, process_group)
    prompts = (config.train.prompts_per_update or config.train.prompts_per_step) // process_group.size
    plan = plan_memory(policy, task, prompts, config.sampling.num_generations)
    checkpointing = ", gradient checkpointing" if plan.gradient_checkpointing else ""
    share = f"{plan.prompts_per_micro_batch} of {plan.micro_batches * plan.prompts_per_micro_batch}"
    reporter.record_setup({"batches": f"{share} prompts at a time{checkpointing}"})
    if config.backend.trainer == "unsloth":  # which has its own
        plan = plan._replace(gradient_checkpointing=False)
    rewind_log(run.rollouts_log, run.saved_step())
    with closing(Curriculum(run, task, schedule)) as curriculum, _with_followers(process_group, "grpo", plan, schedule):
        yield _grpo_loop(run, base, policy, plan, schedule, process_group, curriculum)


def start_policy(run: Run, base: Policy) -> Policy:
    return _policy_of(base, choose(run, "start"))


def time_evaluation(reporter: Reporter, task: Task, base: Policy, seconds: float) -> budget.EvaluationCost:
    decoding = Decoding.of(task.config.sampling, task.config.eval.greedy)
    start = start_policy(reporter.run, base)
    return budget.time_evaluation(task, model_actor(base, decoding), model_actor(start, decoding), seconds)


def _fit_evaluation(reporter: Reporter, task: Task, base: Policy) -> tuple[int, budget.EvaluationCost]:
    """How many problems to evaluate on and, if there is a time budget, what each costs."""
    wanted, minutes = evaluation_size(task), task.config.train.max_minutes
    if not (wanted and minutes):
        return wanted, budget.EvaluationCost(0, 0)
    reporter.report("timing")
    cost = time_evaluation(reporter, task, base, 60 * minutes * budget.TIMING_SHARE)
    problems = budget.affordable_problems(cost, minutes)
    if _grpo_is_optional(reporter.run):  # it gets only the time that a full test of the start leaves
        problems = max(problems, int((60 * minutes - reporter.seconds_spent) / cost.without_grpo))
    problems = min(wanted, problems)
    if problems < wanted:
        reporter.record_notes(["The time budget leaves room to evaluate on only some of the held-out problems."])
    return problems, cost


def _run_grpo(
    reporter: Reporter,
    task: Task,
    base: Policy,
    process_group: ProcessGroup,
    problems: int,
    cost: budget.EvaluationCost,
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
        extended_at=run.extended_at,
    )
    if not schedule.steps or _has_no_time_for_grpo(reporter, schedule, validation_seconds):
        with atomically(run.final_adapter, durably=True) as folder:
            shutil.copytree(run.start_adapter, folder)
        return
    with grpo_stage(reporter, task, base, process_group, schedule) as (loop, grpo):
        assert grpo.curriculum
        validator = RewardValidator(run, task, grpo, validated) if validated else None
        loop.train(reporter, validator, partial(grpo_stop, run, grpo.curriculum))
        _keep(loop.policy, run.final_adapter, loop.checkpoints.save_weights)


def _grpo_is_optional(run: Run) -> bool:
    """It has not begun, runs only for as long as it helps, and has a trained start to fall back on."""
    return bool(run.config.train.patience) and run.start_is_trained and not run.saved_step() and run.extended_at is None


def _has_no_time_for_grpo(reporter: Reporter, schedule: Schedule, validation_seconds: float) -> bool:
    if not (schedule.seconds_left and _grpo_is_optional(reporter.run)):
        return False
    if schedule.seconds_left() >= budget.FEWEST_GRPO_CHECKS * validation_seconds:
        return False
    reporter.record_early_end("The time budget left no room for GRPO after the warm start.")
    return True


@contextmanager
def _with_followers(
    process_group: ProcessGroup, stage: TrainingPhase, plan: MemoryPlan, schedule: Schedule
) -> Iterator[None]:
    """They make their loops while the leader makes its own inside the block."""
    process_group.tell_all((stage, plan, schedule.steps))
    yield
    process_group.tell_all(None)
    process_group.services.clear()


def _grpo_loop(
    run: Run,
    base: Policy,
    policy: Policy,
    plan: MemoryPlan,
    schedule: Schedule,
    process_group: ProcessGroup,
    curriculum: Curriculum | None,
) -> tuple[Loop, Grpo]:
    config, reference = run.config, None
    if config.lora.all_weights and config.train.beta:
        reference = start_policy(run, base)
    actors = Actors(policy, config.sampling, process_group)
    grpo = Grpo(run, actors, plan, curriculum, reference)
    loop = Loop(run, grpo, plan, schedule, process_group)
    if config.backend.trainer == "unsloth":
        actors.sampler = UnslothSampler(run, policy, lambda: loop.step)
    elif chosen_sampler(config) == "vllm":
        attach_vllm(actors, config, loop.accelerator, lambda: loop.step)
    return loop, grpo


def _first_policy(run: Run, base: Policy, process_group: ProcessGroup) -> Policy:
    """Before any warm start."""
    config = run.config
    adapter = config.adapter and local_folder(config.adapter, config.adapter_revision)
    if adapter:
        policy = with_adapter(base, adapter, trainable=True, check_base=config.check_adapter_base)
    else:
        policy = with_new_adapter(base, config.lora, config.seed)
    if not config.lora.all_weights:
        return policy
    is_the_base = not (config.adapter or config.warm_start.steps)
    return base if is_the_base else with_all_weights(base, config.model, adapter, process_group.shards)


def _grpo_policy(run: Run, base: Policy, process_group: ProcessGroup) -> Policy:
    """Always from the start, which is the reference; a resume then loads its checkpoint over it."""
    if run.config.backend.trainer == "unsloth":
        return load_with_unsloth(run, base)
    if run.config.lora.all_weights:
        return with_all_weights(base, choose(run, "start").model, sharded=process_group.shards)
    return with_adapter(base, run.start_adapter, trainable=True)


def _policy_of(base: Policy, choice: ModelChoice) -> Policy:
    if choice.adapter:
        return with_adapter(base, choice.adapter)
    return base if choice.model == base.model.name_or_path else load_like(base, choice.model)


def _keep(policy: Policy, target: Path, save: Callable[[Path], None] | None) -> None:
    with atomically(target, durably=True) as folder:
        if save:
            save(folder)
        policy.encoder.save(folder)
