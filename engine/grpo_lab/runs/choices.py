"""The weights that a run offers to Chat, Play, evaluation and publishing."""

from pathlib import Path
from typing import Any, NamedTuple

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError
from grpo_lab.runs.run import Run


class ModelChoice(NamedTuple):
    model: str
    adapter: str | None
    device: str
    precision: str
    template_arguments: dict[str, Any]
    label: str  # says exactly which weights these are
    from_elsewhere: bool = False  # the adapter is no run's
    check_base: bool = False
    quantization: str = "none"
    revision: str | None = None  # of a Hub model
    run_folder: Path | None = None  # of the run whose base model this needs, as it was then


def base_choice(config: RunConfig) -> ModelChoice:
    label = f"Base: {config.model}, no adapter"
    choice = ModelChoice(config.model, None, config.device, config.precision, config.env.template_arguments, label)
    choice = choice._replace(revision=config.model_revision)
    return choice._replace(quantization="4bit") if config.quantization == "4bit" else choice


def outside_choice(config: RunConfig, adapter: str | None) -> ModelChoice:
    """An adapter from the Hub or a folder, on the config's model."""
    return base_choice(config)._replace(
        adapter=adapter, label=f"Adapter: {adapter}", from_elsewhere=True, check_base=config.check_adapter_base
    )


def checkpoint_names(run: Run) -> list[str]:
    return ["base", *(["start"] if run.start_adapter.exists() else []), *trained_steps(run)]


def trained_steps(run: Run) -> dict[str, int]:
    """Each name of the run's trained weights, with their GRPO step. Step 0 is the start."""
    steps, best = list(reversed(run.checkpoints())), run.best_step()
    if not steps and not run.final_adapter.exists():
        return {}
    named = {"trained": steps[0] if steps else 0}
    if best or run.config.default_checkpoint == "recommended":
        named["recommended"] = run.recommended_step()
    if best:
        named["best"] = best
    return named | {f"step {step}": step for step in steps}


def step_named(run: Run, name: str = "") -> int:
    """An empty name is the run's default checkpoint."""
    name = name or run.config.default_checkpoint
    if name in ("start", "0", "step 0") and run.start_is_trained:
        return 0
    steps = trained_steps(run)
    if not steps:
        raise InputError(f"Run {run.id} has no GRPO checkpoint yet.")
    step = ({"recommended": steps["trained"]} | steps).get(f"step {name}" if name.isdigit() else name)
    if step is None:
        raise InputError(f"Run {run.id} has no checkpoint {name!r}. Choose from: {', '.join(steps)}.")
    return step


def choose(run: Run, name: str = "") -> ModelChoice:
    """An empty name is the run's default checkpoint."""
    if name == "base":
        return _base_of(run)
    step = 0 if name == "start" and run.start_adapter.exists() else step_named(run, name)
    if step:
        return _with_weights(run, run.weights_at(step))._replace(label=f"Trained: GRPO step {step} of {run.id}")
    origin = f"adapter {run.config.adapter}" if run.config.adapter else "the base model"
    warm_steps = run.steps_done("warm_start")
    warm = f" after {warm_steps} warm-start steps" if warm_steps else ""
    start = _with_weights(run, run.start_adapter) if run.start_is_trained else _base_of(run)
    if name != "start" and warm_steps and not run.saved_step() and run.final_adapter.exists():
        return start._replace(label=f"Trained: {warm_steps} supervised steps of {run.id}")
    return start._replace(label=f"Start of GRPO: {origin}{warm}")


def _with_weights(run: Run, folder: Path) -> ModelChoice:
    if run.config.lora.all_weights:
        return base_choice(run.config)._replace(model=str(folder), revision=None)
    return _base_of(run)._replace(adapter=str(folder))


def _base_of(run: Run) -> ModelChoice:
    return base_choice(run.config)._replace(run_folder=run.folder)
