"""Pointing transformers' TensorBoard, W&B and Trackio callbacks at a run. They read much from the environment."""

import os
from typing import Any

from engine.runs.run import Run

PROJECT = "grpo-lab"


def tracker_arguments(run: Run) -> dict[str, Any]:
    if not run.config.train.report_to:
        return {}
    os.environ.setdefault("WANDB_PROJECT", PROJECT)
    os.environ |= {
        "TENSORBOARD_LOGGING_DIR": str(run.folder / "tensorboard"),
        "WANDB_DIR": str(run.folder),
        "WANDB_RUN_ID": run.id,  # with the next, a resume continues the same curves
        "WANDB_RESUME": "allow",
    }
    return {
        "report_to": run.config.train.report_to,
        "run_name": run.id,
        "project": PROJECT,
        # Given a Space, Trackio would otherwise make it public, and a public snapshot beside it.
        "hub_private_repo": True,
        "trackio_static_space_id": False,
    }
