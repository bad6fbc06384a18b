"""Stages with rates of their own, when the run's rate is varied."""

from grpo_lab.config.loading import override
from grpo_lab.config.run_config import RunConfig


def with_stage_rates_scaled(original: RunConfig, varied: RunConfig) -> RunConfig:
    """Each stage keeps its rate's ratio to the run's. Otherwise only the stages that name none would vary."""
    factor = varied.train.learning_rate / original.train.learning_rate
    if factor == 1 or not varied.stages:
        return varied
    stages = []
    for stage in varied.stages:
        table = stage.model_dump(exclude_none=True)
        if stage.learning_rate:
            table["learning_rate"] = float(f"{stage.learning_rate * factor:.6g}")
        stages.append(table)
    # New stages would otherwise bring their own length.
    length = {"train.max_steps": varied.train.max_steps, "train.epochs": varied.train.epochs}
    return override(varied, {"stages": stages} | length)
