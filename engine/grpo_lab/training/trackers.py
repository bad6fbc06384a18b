"""Sending a run's curves to TensorBoard, W&B and Trackio, through Accelerate."""

import os
from collections.abc import Mapping, Sequence

from accelerate.tracking import GeneralTracker, TensorBoardTracker, TrackioTracker, WandBTracker

from grpo_lab.runs.run import Run

PROJECT = "grpo-lab"
STEP = "train/global_step"
SHARED_SETTINGS = {"seed", "precision", "quantization", "sampling", "warm_start", "train", "lora"}  # no data or paths


class Trackers:
    def __init__(self, run: Run, names: Sequence[str]) -> None:
        self.trackers = [_start(name, run) for name in names]

    def log(self, section: str, step: int, metrics: Mapping[str, float]) -> None:
        values = {f"{section}/{name}": value for name, value in metrics.items()}
        for tracker in self.trackers:
            if tracker.name == "tensorboard":
                tracker.log(values, step=step)
            else:  # their own step may only rise, and a resume goes back
                tracker.log(values | {STEP: step})

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.finish()


def _start(name: str, run: Run) -> GeneralTracker:
    """Under the run's id, so that a resume continues the same curves."""
    options = {"name": run.id, "resume": "allow", "config": run.config.model_dump(include=SHARED_SETTINGS)}
    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", run.folder)
    elif name == "wandb":
        tracker = WandBTracker(os.environ.get("WANDB_PROJECT", PROJECT), id=run.id, dir=run.folder, **options)
    else:  # given a Space, Trackio would otherwise make it public
        tracker = TrackioTracker(PROJECT, private=True, **options)
    tracker.start()
    if name == "wandb":
        tracker.run.define_metric("*", step_metric=STEP)
    return tracker
