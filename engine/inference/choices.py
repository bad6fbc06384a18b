"""The weights that a run offers to Chat and Play."""

from engine.config import RunConfig
from engine.errors import InputError
from engine.inference.messages import ModelChoice
from engine.runs.run import Run


def base_choice(config: RunConfig) -> ModelChoice:
    label = f"Base: {config.model}, no adapter"
    return ModelChoice(config.model, None, config.device, config.precision, config.env.template_arguments, label)


def start_choice(config: RunConfig) -> ModelChoice:
    """What a run with this config would begin from."""
    return base_choice(config)._replace(adapter=config.adapter)


def checkpoint_names(run: Run) -> list[str]:
    steps = [f"step {step}" for step in reversed(run.checkpoints())]
    return [
        "base",
        *(["start"] if run.start_adapter.exists() else []),
        *(["latest", *steps] if steps else []),
    ]


def choose(run: Run, name: str) -> ModelChoice:
    if name not in checkpoint_names(run):
        raise InputError(f"Run {run.id} has no checkpoint {name!r}.")
    config = run.config
    base = base_choice(config)
    if name == "base":
        return base
    if name == "start":
        origin = f"adapter {config.adapter}" if config.adapter else "the base model"
        warm = f" after {config.warm_start.steps} warm-start steps" if config.warm_start.steps else ""
        return base._replace(adapter=str(run.start_adapter), label=f"Start of GRPO: {origin}{warm}")
    step = run.latest_checkpoint()[0] if name == "latest" else int(name.removeprefix("step "))
    return base._replace(adapter=str(run.checkpoints()[step]), label=f"Trained: GRPO step {step} of {run.id}")
