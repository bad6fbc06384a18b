"""Running a stage: its metrics log, checkpoints, stopping and resuming."""

import shutil
import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer import OPTIMIZER_NAME

from engine.errors import InputError, Stopped
from engine.runs.files import append_record, remove_folder, rewind_log
from engine.runs.run import Run, Stage
from engine.training.reporter import Reporter
from engine.training.stage_trainer import StageTrainer, scratch_folder


def latest_checkpoint(run: Run, stage: Stage) -> tuple[int, str | None]:
    step, folder = max(run.checkpoints(stage).items(), default=(0, None))
    return step, str(folder) if folder else None


def run_stage(trainer: StageTrainer, stage: Stage, reporter: Reporter) -> None:
    """Train from the stage's last checkpoint, if any, to its end. Raises Stopped if asked to stop first."""
    run = reporter.run
    step, checkpoint = latest_checkpoint(run, stage)
    rewind_log(run.metrics_log(stage), step)
    recorder = _Recorder(stage, reporter, trainer)
    trainer.add_callback(recorder)
    reporter.report(stage, step, 0 if trainer.schedule.seconds_left else trainer.schedule.steps)
    try:
        trainer.train(checkpoint)
    except (Stopped, InputError):
        # These come from sampling and scoring, before the step has touched anything: keep the steps so far.
        if trainer.state.global_step not in (0, *run.checkpoints(stage)):
            trainer._save_checkpoint(trainer.model, None)
            recorder.on_save(trainer.args, trainer.state, None)
        raise
    shutil.rmtree(scratch_folder(run))
    if trainer.state.global_step < trainer.schedule.steps:
        raise Stopped


class _Recorder(TrainerCallback):
    def __init__(self, stage: Stage, reporter: Reporter, trainer: StageTrainer) -> None:
        self.stage, self.reporter, self.run = stage, reporter, reporter.run
        self.trainer, self.schedule = trainer, trainer.schedule

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._validation_is_due(state):  # of the start, or one that a stop cut short
            self.trainer.evaluate()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.step_began = time.perf_counter()

    def on_optimizer_step(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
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
        if self.trainer.gradients.backprop.chunks.most_rows:
            self.reporter.record_notes(["Memory ran out, so updates go in smaller chunks: the same, but slower."])
        self.reporter.report(self.stage, state.global_step, self.schedule.steps)

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        # A checkpoint gets its name only when whole, so a kill while saving costs nothing.
        folder = self.run.checkpoint_folder(self.stage)
        folder.mkdir(parents=True, exist_ok=True)
        (scratch_folder(self.run) / f"checkpoint-{state.global_step}").rename(folder / str(state.global_step))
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
