"""What every stage's trainer shares: arguments, the metrics log, checkpoints, stopping and resuming."""

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerControl, TrainerState

from engine.errors import InputError, Stopped
from engine.models.adapters import save_adapter
from engine.models.policy import Policy
from engine.runs.files import append_record, rewind_log
from engine.runs.run import Run, Stage
from engine.training.memory_plan import MemoryPlan
from engine.training.reporter import Reporter


def stage_arguments(run: Run, policy: Policy, plan: MemoryPlan) -> dict[str, Any]:
    return {
        "output_dir": str(_scratch(run)),
        "seed": run.config.seed,
        "use_cpu": policy.device.type == "cpu",
        "bf16": False,  # the frozen weights already have their precision, and autocast only adds casts
        "gradient_accumulation_steps": plan.micro_batches,
        "gradient_checkpointing": plan.gradient_checkpointing,
        "save_steps": run.config.train.save_steps,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "ignore_data_skip": True,  # the dataset is a placeholder: problems come from the step's number
    }


class StageTrainer(Trainer):
    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        save_adapter(self.model, Path(output_dir))

    def _get_grad_norm(self, model: Any, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        norm = super()._get_grad_norm(model, grad_norm)
        if not norm.isfinite():
            model.zero_grad()  # the optimiser skips weights with no gradient; the log shows a null norm
        return norm


def run_stage(trainer: StageTrainer, stage: Stage, reporter: Reporter) -> None:
    """Train from the stage's last checkpoint, if any, to its end. Raises Stopped if asked to stop first."""
    run = reporter.run
    step, checkpoint = max(run.checkpoints(stage).items(), default=(0, None))
    rewind_log(run.metrics_log(stage), step)
    trainer.args._n_gpu = min(1, trainer.args.n_gpu)  # or Trainer would spread one process over every GPU
    trainer.remove_callback(PrinterCallback)
    recorder = _Recorder(stage, reporter)
    trainer.add_callback(recorder)
    reporter.report(stage, step, trainer.args.max_steps)
    try:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    except (Stopped, InputError):
        # These come from sampling and scoring, before the step has touched anything: keep the steps so far.
        if trainer.state.global_step not in (0, *run.checkpoints(stage)):
            trainer._save_checkpoint(trainer.model, None)
            recorder.on_save(trainer.args, trainer.state, None)
        raise
    shutil.rmtree(_scratch(run))
    if trainer.state.global_step < trainer.args.max_steps:
        raise Stopped


def _scratch(run: Run) -> Path:
    return run.folder / ".saving"


class _Recorder(TrainerCallback):
    def __init__(self, stage: Stage, reporter: Reporter) -> None:
        self.stage, self.reporter, self.run = stage, reporter, reporter.run
        self.step_began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_began = time.perf_counter()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.reporter.should_stop:
            control.should_save = control.should_training_stop = True

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return  # the closing summary
        record = {"step": state.global_step, **logs, "step_time": time.perf_counter() - self.step_began}
        record.pop("epoch", None)  # of the placeholder dataset
        append_record(self.run.metrics_log(self.stage), record)
        self.reporter.report(self.stage, state.global_step, state.max_steps)

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        # A checkpoint gets its name only when whole, so a kill while saving costs nothing.
        folder = self.run.checkpoint_folder(self.stage)
        folder.mkdir(parents=True, exist_ok=True)
        (_scratch(self.run) / f"checkpoint-{state.global_step}").rename(folder / str(state.global_step))
