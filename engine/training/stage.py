"""What every stage's trainer shares: arguments, the metrics log, checkpoints, stopping and resuming."""

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer import OPTIMIZER_NAME

from engine.config_sections import Optimiser
from engine.errors import InputError, Stopped
from engine.models.all_weights import refresh_working_copy, save_weights
from engine.models.policy import Policy
from engine.runs.files import append_record, remove_folder, rewind_log
from engine.runs.run import Run, Stage
from engine.training.memory_plan import MemoryPlan
from engine.training.reporter import Reporter
from engine.training.schedule import Schedule
from engine.training.validation import Validator

MUON_MOMENTUM = 0.9
RATE_CURVE_POINTS = 10**6


def stage_arguments(run: Run, policy: Policy, plan: MemoryPlan, optim: Optimiser) -> dict[str, Any]:
    return {
        **({} if optim == "muon" else {"optim": optim}),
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
    policy: Policy
    schedule: Schedule
    optim: Optimiser
    optimizer: Any
    validator: Validator | None = None
    step_began = 0.0

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optim == "muon":
            weights = [weight for weight in self.model.parameters() if weight.requires_grad]
            if any(weight.ndim != 2 for weight in weights):
                raise InputError("optim: muon trains matrices alone, and this run also trains vectors. Choose AdamW.")
            self.optimizer = torch.optim.Muon(
                weights,
                lr=self.args.learning_rate,
                weight_decay=self.args.weight_decay,
                momentum=MUON_MOMENTUM,
                adjust_lr_fn="match_rms_adamw",  # so that rates mean about the same for both
            )
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.schedule.is_plain:
            return super().create_scheduler(num_training_steps, optimizer)
        # Lengths differ and may change, so the library's curve is read at the share of a stage that is done.
        curve = super().create_scheduler(RATE_CURVE_POINTS, optimizer).lr_lambdas[0]
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer,
            lambda done: self.schedule.rate_after(done, lambda share: curve(share * RATE_CURVE_POINTS)),
        )
        return self.lr_scheduler

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        timed = {"step_time": time.perf_counter() - self.step_began} if "loss" in logs else {}
        super().log(logs | timed, start_time)

    def evaluate(self, **_: Any) -> dict[str, float]:
        assert self.validator
        means = {f"eval_{name}": mean for name, mean in self.validator.validate(self.state.global_step).items()}
        self.log(means)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, means)
        return means

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        save_weights(self.policy, Path(output_dir))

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
    recorder = _Recorder(stage, reporter, trainer)
    trainer.add_callback(recorder)
    reporter.report(stage, step, 0 if trainer.schedule.seconds_left else trainer.schedule.steps)
    try:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    except (Stopped, InputError):
        # These come from sampling and scoring, before the step has touched anything: keep the steps so far.
        if trainer.state.global_step not in (0, *run.checkpoints(stage)):
            trainer._save_checkpoint(trainer.model, None)
            recorder.on_save(trainer.args, trainer.state, None)
        raise
    shutil.rmtree(_scratch(run))
    if trainer.state.global_step < trainer.schedule.steps:
        raise Stopped


def _scratch(run: Run) -> Path:
    return run.folder / ".saving"


class _Recorder(TrainerCallback):
    def __init__(self, stage: Stage, reporter: Reporter, trainer: StageTrainer) -> None:
        self.stage, self.reporter, self.run = stage, reporter, reporter.run
        self.trainer, self.schedule = trainer, trainer.schedule

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        policy = self.trainer.policy
        refresh_working_copy(policy)  # a resume has just loaded the master
        if policy.master and args.gradient_checkpointing:  # Trainer turned it on for the master alone
            policy.model.train().gradient_checkpointing_enable()
        if self._validation_is_due(state):  # of the start, or one that a stop cut short
            self.trainer.evaluate()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.step_began = time.perf_counter()

    def on_optimizer_step(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        refresh_working_copy(self.trainer.policy)
        seconds = time.perf_counter() - self.trainer.step_began
        self.schedule.replan(state.global_step + 1, seconds)  # before the next rate is set

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_last = state.global_step >= self.schedule.steps
        if is_last or self.reporter.should_stop:
            control.should_save = control.should_training_stop = True
        if self._validation_is_due(state) and (is_last or not self.reporter.should_stop):
            control.should_save = control.should_evaluate = True  # any step that is validated may be the best

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        state.log_history.clear()  # or every checkpoint would hold a copy of the whole log
        if "loss" not in logs:
            return  # a validation, or the closing summary
        record = {"step": state.global_step, **logs}
        record["step_time"] = record.pop("step_time")  # last, where a reader looks to see that a line is new
        record.pop("epoch", None)  # of the placeholder dataset
        append_record(self.run.metrics_log(self.stage), record)
        self.reporter.report(self.stage, state.global_step, self.schedule.steps)

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        # A checkpoint gets its name only when whole, so a kill while saving costs nothing.
        folder = self.run.checkpoint_folder(self.stage)
        folder.mkdir(parents=True, exist_ok=True)
        (_scratch(self.run) / f"checkpoint-{state.global_step}").rename(folder / str(state.global_step))
        for older in list(self.run.checkpoints(self.stage).values())[:-1]:
            (older / OPTIMIZER_NAME).unlink(missing_ok=True)  # twice the weights' size, and only a resume needs it
        if limit := self.run.config.train.save_total_limit:
            best = self.run.best_step()
            for step, old in list(self.run.checkpoints(self.stage).items())[:-limit]:
                if step != best:
                    remove_folder(old)

    def _validation_is_due(self, state: TrainerState) -> bool:
        validator = self.trainer.validator
        return validator is not None and validator.is_due(state.global_step, self.schedule.steps)
