"""A whole run, top to bottom: load, warm start, GRPO, evaluate. Each part is skipped if already done."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

from engine.backends.quantization import is_quantised
from engine.config_files import store_setting
from engine.errors import InputError
from engine.evaluation.comparison import Comparison
from engine.evaluation.evaluate import evaluate
from engine.evaluation.held_out import evaluation_size
from engine.models.adapters import with_adapter, with_new_adapter
from engine.models.all_weights import load_like, save_weights, with_all_weights
from engine.models.decoding import Decoding
from engine.models.loading import load_for_run, needs_four_bits
from engine.models.policy import Policy
from engine.rollouts.model_actor import model_actor
from engine.runs.choices import ModelChoice, choose
from engine.runs.files import atomically, rewind_log
from engine.runs.run import Run
from engine.settling import check_gaps
from engine.task import Task
from engine.training import budget
from engine.training.batches import BatchSource
from engine.training.curriculum import Curriculum, stage_plan
from engine.training.memory_plan import plan_memory
from engine.training.reporter import Reporter
from engine.training.schedule import Schedule
from engine.training.stage import run_stage
from engine.training.trainer import GrpoTrainer
from engine.training.validation import Validator, validation_size
from engine.training.warm_start import WarmStartTrainer


def train_run(reporter: Reporter) -> None:
    fix_quantization(reporter)
    run, config = reporter.run, reporter.run.config
    with closing(Task(config)) as task:
        base = load_for(reporter, task)
        if not run.start_adapter.exists():
            make_start(reporter, task, base)
        problems, cost = _fit_evaluation(reporter, task, base)
        if not run.final_adapter.exists():
            _run_grpo(reporter, task, base, problems, cost)
        if problems:
            reporter.report("evaluating")
            evaluate(
                Comparison(run, config, most_problems=problems),
                partial(_policy_of, base),
                partial(reporter.report, "evaluating"),
                task,
            )


def fix_quantization(reporter: Reporter) -> None:
    """Auto chooses before anything is trained, and never again: an adapter belongs with the weights that it met."""
    run = reporter.run
    has_begun = run.start_adapter.exists() or run.checkpoints("warm_start")
    if run.config.quantization == "auto" and not has_begun and needs_four_bits(run.config):
        store_setting(run.folder / "config.toml", "quantization", "4bit")
        reporter.run = Run(run.folder)


def load_for(reporter: Reporter, task: Task) -> Policy:
    """Prepare the task, and load the base model."""
    config = reporter.run.config
    task.prepare()
    check_gaps(config, task.env)
    too_few = config.eval.episodes and not evaluation_size(task)
    reporter.record_notes([*task.notes, *(["Too few rows are held out to evaluate on."] if too_few else [])])
    base = load_for_run(reporter.run)
    reporter.record_setup(
        {
            "device": base.device.type,
            "precision": str(base.model.dtype).removeprefix("torch."),
            **({"quantization": "4-bit NF4"} if is_quantised(base.model) else {}),
            "path": "shared-prefix fast path" if base.fast else f"plain path, as {base.plain_reason}",
        }
    )
    return base


def make_start(reporter: Reporter, task: Task, base: Policy) -> None:
    run, config = reporter.run, reporter.run.config
    if config.adapter:
        policy = with_adapter(base, config.adapter, trainable=True, check_base=config.check_adapter_base)
    else:
        policy = with_new_adapter(base, config.lora, config.seed)
    if config.lora.all_weights:
        is_the_base = not (config.adapter or config.warm_start.steps)
        policy = base if is_the_base else with_all_weights(base, config.model, config.adapter)
    if config.warm_start.steps:
        schedule = Schedule(config.warm_start.steps, budget.seconds_left(reporter, budget.WARM_START_SHARE))
        run_stage(WarmStartTrainer(run, task, policy, schedule), "warm_start", reporter)
        if schedule.steps < schedule.most_steps:
            reporter.record_notes([f"The time budget cut the warm start to {schedule.steps:,} steps."])
    _keep(policy, run.start_adapter)
    shutil.rmtree(run.checkpoint_folder("warm_start"), ignore_errors=True)


def grpo_trainer(reporter: Reporter, task: Task, base: Policy, schedule: Schedule) -> GrpoTrainer:
    run, config = reporter.run, reporter.run.config
    # Always from the start, which is the reference; a resume then loads its checkpoint over it.
    if config.lora.all_weights:
        start = choose(run, "start")
        policy, reference = with_all_weights(base, start.model), _policy_of(base, start) if config.train.beta else None
    else:
        policy, reference = with_adapter(base, run.start_adapter, trainable=True), None
    sampling, prompts = config.sampling, config.train.prompts_per_update or config.train.prompts_per_step
    plan = plan_memory(policy, task, prompts, sampling.num_generations)
    checkpointing = ", gradient checkpointing" if plan.gradient_checkpointing else ""
    reporter.record_setup({"batches": f"{plan.micro_batches} × {plan.prompts_per_micro_batch} groups{checkpointing}"})
    rewind_log(run.rollouts_log, run.saved_step())
    source = BatchSource(
        run,
        Curriculum(run, task, schedule),
        lambda temperature: model_actor(policy, Decoding.of(sampling.model_copy(update={"temperature": temperature}))),
    )
    return GrpoTrainer(run, policy, source, plan, schedule, reference)


def time_evaluation(reporter: Reporter, task: Task, base: Policy, seconds: float) -> budget.EvaluationCost:
    decoding = Decoding.of(task.config.sampling, task.config.eval.greedy)
    start = _policy_of(base, choose(reporter.run, "start"))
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


def _run_grpo(reporter: Reporter, task: Task, base: Policy, problems: int, cost: budget.EvaluationCost) -> None:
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
    trainer = grpo_trainer(reporter, task, base, schedule)
    if validated:
        trainer.validator = Validator(run, task, trainer.source, validated)
    with closing(trainer.source.curriculum):
        run_stage(trainer, "grpo", reporter)
    _keep(trainer.policy, run.final_adapter)


def _keep(policy: Policy, target: Path) -> None:
    with atomically(target) as folder:
        if policy.master or policy.model is not policy.transformer:  # else it is the base, which needs no copy
            save_weights(policy, folder)
        policy.encoder.save(folder)


def _policy_of(base: Policy, choice: ModelChoice) -> Policy:
    if choice.adapter:
        return with_adapter(base, choice.adapter)
    return base if choice.model == base.model.name_or_path else load_like(base, choice.model)
