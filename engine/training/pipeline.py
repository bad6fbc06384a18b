"""A whole run, top to bottom: load, warm start, GRPO, evaluate. Each part is skipped if already done."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

from engine.envs.contract import Environment
from engine.evaluation.evaluate import evaluate
from engine.evaluation.held_out import HeldOut
from engine.models.adapters import save_adapter, with_adapter, with_new_adapter
from engine.models.decoding import Decoding
from engine.models.loading import load_base
from engine.models.policy import Policy
from engine.rollouts.model_actor import model_actor
from engine.runs.files import atomically, rewind_log
from engine.settling import check_gaps
from engine.task import Task
from engine.training.batches import BatchSource
from engine.training.memory_plan import plan_memory
from engine.training.reporter import Reporter
from engine.training.stage import run_stage
from engine.training.trainer import GrpoTrainer
from engine.training.warm_start import WarmStartTrainer


def train_run(reporter: Reporter) -> None:
    with closing(Task(reporter.run.config)) as task:
        _train(reporter, task.prepare())


def _train(reporter: Reporter, task: Task) -> None:
    run, config = reporter.run, reporter.run.config
    check_gaps(config, task.env)
    too_few = task.env.held_out_size(config.eval.split) in (0, 1)
    skipped = ["Too few rows are held out to evaluate on."] if too_few and config.eval.episodes else []
    reporter.record_notes([*task.notes, *skipped])
    base = load_base(config.model, config.device, config.precision).with_template(config.env.template_arguments)
    reporter.record_setup(
        {
            "device": base.device.type,
            "precision": str(base.model.dtype).removeprefix("torch."),
            "path": "shared-prefix fast path" if base.fast else f"plain path, as {base.plain_reason}",
        }
    )
    if not run.start_adapter.exists():
        _make_start(reporter, task.env, base)
    if not run.final_adapter.exists():
        _run_grpo(reporter, task, base)
    if config.eval.episodes and not too_few:
        reporter.report("evaluating")
        evaluate(run, HeldOut(task, config.eval), base, partial(reporter.report, "evaluating"))


def _make_start(reporter: Reporter, env: Environment, base: Policy) -> None:
    run, config = reporter.run, reporter.run.config
    if config.adapter:
        policy = with_adapter(base, config.adapter, trainable=True)
    else:
        policy = with_new_adapter(base, config.lora, config.seed)
    if config.warm_start.steps:
        run_stage(WarmStartTrainer(run, env, policy), "warm_start", reporter)
    _keep(policy, run.start_adapter)
    shutil.rmtree(run.checkpoint_folder("warm_start"), ignore_errors=True)


def _run_grpo(reporter: Reporter, task: Task, base: Policy) -> None:
    run, config = reporter.run, reporter.run.config
    # Always from the start, which TRL copies as the reference; a resume then loads its checkpoint over it.
    policy = with_adapter(base, run.start_adapter, trainable=True)
    sampling = config.sampling
    plan = plan_memory(policy, task.env, config, config.train.prompts_per_step, sampling.num_generations)
    checkpointing = ", gradient checkpointing" if plan.gradient_checkpointing else ""
    reporter.record_setup({"batches": f"{plan.micro_batches} × {plan.prompts_per_micro_batch} groups{checkpointing}"})
    rewind_log(run.rollouts_log, run.saved_step())
    source = BatchSource(run, task, model_actor(policy, Decoding.of(sampling)))
    run_stage(GrpoTrainer(run, policy, source, plan), "grpo", reporter)
    _keep(policy, run.final_adapter)


def _keep(policy: Policy, target: Path) -> None:
    with atomically(target) as folder:
        save_adapter(policy.model, folder)
        policy.encoder.tokenizer.save_pretrained(folder)
