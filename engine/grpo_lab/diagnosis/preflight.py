"""Preflight: will this run learn, will it fit, and how long will it take? Judges what a dry run measured."""

import math
from pathlib import Path
from statistics import median

import numpy as np
from pydantic import BaseModel

from grpo_lab.config.backends import process_count
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import BEST_SAMPLE_EPOCHS
from grpo_lab.diagnosis.findings import LONGEST_COMPLETION, PARSED_SHARE, Finding, cut_off, no_signal, truncation
from grpo_lab.diagnosis.trials import Trial, with_trials
from grpo_lab.runs.log_tail import Columns, read_columns
from grpo_lab.runs.run import Run

GROUPS = 8
WARM_START_STEPS = 3
MEMORY_SHARE = 0.85
LONG_REPLY_PERCENTILE = 90
BEST_SAMPLE_TRIES = 16
MEASURE_ONLY = "--measure-only"  # the worker's flag for trying no remedies


class Measurements(BaseModel):
    """What the dry run's logs do not hold."""

    loading_seconds: float
    start_seconds: float  # the shortened warm start, with any search for the best samples
    sampling_seconds: float  # for GROUPS groups
    evaluation_seconds: float
    validation_seconds: float
    train_size: int
    has_demonstrations: bool
    good_reply_tokens: list[int]
    best_samples: int | None  # problems that had one, if they were looked for
    has_seen_signal: bool
    gpu_memory_bytes: int | None  # the peak before any remedy was tried
    memory_total_bytes: int
    trials: list[Trial] = []


class LayerSignal(BaseModel):
    weight: float
    mean: float | None
    group_std: float
    advantage_share: float | None


class Preflight(BaseModel):
    groups: int
    samples: int
    before_warm_start: bool  # the replies are not yet those that GRPO will meet
    of_demonstrations: bool = False  # the replies are not the model's, as the run has no GRPO
    layers: dict[str, LayerSignal]
    no_signal_share: float
    parsed_share: float
    truncated_share: float
    prompt_tokens_mean: float
    prompt_tokens_max: int
    completion_tokens_mean: float
    grad_norm: float | None
    peak_memory_bytes: int  # on the GPU if the run uses one
    memory_total_bytes: int
    warm_start_steps: int = 0
    steps: int  # of GRPO
    step_seconds: float  # of GRPO or, in a run without it, of the warm start
    projected_seconds: float
    may_end_sooner: bool = False  # at a plateau
    setup: dict[str, str]
    notes: list[str]
    findings: list[Finding] = []
    trials: list[Trial] = []

    def verdict(self) -> str:
        if self.findings:
            return f"{len(self.findings)} problem{'s' * (len(self.findings) > 1)} to look at before you start."
        if not self.steps:
            return "No problem found. The run fits. It is supervised tuning alone, which needs no signal from groups."
        if self.before_warm_start:
            return "No problem found. The run fits; its signal can be judged only after the warm start."
        return "No problem found. The run fits, and its groups have signal to learn from."


def dry_run_log(run: Run) -> Path:
    return run.folder / "dry_run.jsonl"


def measurements_file(run: Run) -> Path:
    return run.folder / "measurements.json"


def dry_run_config(config: RunConfig) -> RunConfig:
    """With several machines, this one's share."""
    train, warm_start, machines = config.train, config.warm_start, config.backend.machines
    changes: dict[str, dict[str, object]] = {
        "train": {
            "max_minutes": None,
            "warmup_ratio": 0.0,
            "report_to": [],
            "prompts_per_step": train.prompts_per_step // machines,
            "prompts_per_update": train.prompts_per_update and train.prompts_per_update // machines,
        },
        "warm_start": {
            "steps": min(WARM_START_STEPS, warm_start.steps),
            "tries": min(BEST_SAMPLE_TRIES, warm_start.tries),
            "batch_size": max(1, warm_start.batch_size // machines),
        },
        "backend": {"machines": 1, "processes": process_count(config)},
    }
    if process_count(config) == 1:
        changes["backend"]["parallel"] = "auto"
    return config.model_copy(
        update={name: getattr(config, name).model_copy(update=own) for name, own in changes.items()}
    )


def is_before_warm_start(config: RunConfig) -> bool:
    """Whether the dry run cuts the warm start short. It holds for a run's config and for its dry run's alike."""
    settings = config.warm_start
    return settings.steps >= (1 if settings.source == "best_samples" else WARM_START_STEPS)


def judge(config: RunConfig, dry_run: Run, peak_resident_bytes: int) -> Preflight:
    measured = Measurements.model_validate_json(measurements_file(dry_run).read_bytes())
    log, status = read_columns(dry_run_log(dry_run)), dry_run.status()
    updates, warm_updates = dry_run.metrics(), dry_run.metrics("warm_start")
    warm_step_seconds = median([record["step_time"] for record in warm_updates] or [0.0])
    step_seconds = updates[-1]["step_time"] if updates else warm_step_seconds
    warm_steps, warm_seconds = _warm_start_projection(config, dry_run, measured, warm_step_seconds)
    steps, seconds = _projection(config, measured, step_seconds, warm_seconds)
    of_demonstrations = not updates and config.warm_start.source == "demonstrations"
    first_update = [*updates, *warm_updates, {"grad_norm": 0.0}][0]
    report = Preflight(
        groups=log.rows * _groups_a_line(dry_run.config),
        samples=1 if of_demonstrations else config.sampling.num_generations,
        before_warm_start=is_before_warm_start(config),
        of_demonstrations=of_demonstrations,
        layers={name: _signal(log, name, weight) for name, weight in dry_run.config.weights.items()},
        no_signal_share=log.mean("frac_reward_zero_std"),
        parsed_share=log.mean("completions/parsed_ratio"),
        truncated_share=log.mean("completions/clipped_ratio"),
        prompt_tokens_mean=log.mean("prompts/mean_length"),
        prompt_tokens_max=int(log.values("prompts/max_length").max()),
        completion_tokens_mean=log.mean("completions/mean_length"),
        grad_norm=first_update["grad_norm"],
        peak_memory_bytes=(status.setup["device"] == "cuda" and measured.gpu_memory_bytes) or peak_resident_bytes,
        memory_total_bytes=measured.memory_total_bytes,
        warm_start_steps=warm_steps,
        steps=steps,
        step_seconds=step_seconds,
        projected_seconds=seconds,
        may_end_sooner=bool((steps and config.train.patience) or (warm_steps and config.warm_start.patience)),
        setup=status.setup,
        notes=status.notes,
        trials=measured.trials,
    )
    found = [with_trials(finding, measured.trials) for finding in reply_findings(dry_run.config, log, measured)]
    if steps and not report.before_warm_start and "no_signal" not in [finding.key for finding in found]:
        found += filter(None, [_never_earned(name, layer, report.groups) for name, layer in report.layers.items()])
    report.findings = [*found, *filter(None, [_tight_memory(report), _bad_gradient(report)])]
    return report


def reply_findings(config: RunConfig, log: Columns, measured: Measurements) -> list[Finding]:
    """What is wrong with the replies. `config` is the dry run's, and the remedies that need a trial are left out."""
    too_long = _answers_do_not_fit(config, measured)
    groups = log.rows * _groups_a_line(config)
    if measured.best_samples == 0:  # then the start is the model that was sampled from
        found = [too_long or truncation(config, log, log.rows), _nothing_to_imitate(config, log, measured)]
    elif is_before_warm_start(config) or config.train.max_steps == 0:
        found = [too_long]
    else:
        found = [too_long or truncation(config, log, log.rows), no_signal(log, log.rows, groups), _unparsed(log)]
    return [finding for finding in found if finding]


def _groups_a_line(config: RunConfig) -> int:
    return 1 if config.train.max_steps == 0 else config.train.prompts_per_step


def _signal(log: Columns, name: str, weight: float) -> LayerSignal:
    mean, spread, share = (log.mean(f"rewards/{name}/{part}") for part in ("mean", "group_std", "advantage_share"))
    return LayerSignal(
        weight=weight,
        mean=None if math.isnan(mean) else mean,
        group_std=spread,
        advantage_share=None if math.isnan(share) else share,
    )


def _warm_start_projection(config: RunConfig, dry_run: Run, measured: Measurements, step: float) -> tuple[int, float]:
    """Its steps, and its seconds."""
    settings = config.warm_start
    check_seconds = float(read_columns(dry_run.warm_start_validation_log).values("seconds").sum())
    steps, searching = settings.steps, 0.0
    if measured.best_samples is not None:
        scale = min(settings.tries, measured.train_size) / min(dry_run.config.warm_start.tries, measured.train_size)
        training = sum(record["step_time"] for record in dry_run.metrics("warm_start"))
        searching = scale * (measured.start_seconds - training - check_seconds)
        steps = min(steps, math.ceil(BEST_SAMPLE_EPOCHS * scale * measured.best_samples / settings.batch_size))
    checks = math.ceil(steps / settings.eval_steps) if settings.eval_steps else 0
    seconds = searching + steps * step + checks * check_seconds
    allowed = 60 * (config.train.max_minutes or math.inf) * settings.time_share - measured.loading_seconds
    if seconds > max(0.0, allowed):
        return math.ceil(steps * max(step, allowed) / seconds), max(step, allowed)
    return steps, seconds


def _projection(config: RunConfig, measured: Measurements, step: float, warm_start: float) -> tuple[int, float]:
    """GRPO steps, and seconds for the whole run."""
    train = config.train
    fixed = measured.loading_seconds + warm_start + measured.evaluation_seconds + measured.validation_seconds
    each = step + (measured.validation_seconds / train.eval_steps if train.eval_steps else 0)
    steps = train.steps(measured.train_size)
    if train.max_minutes and fixed + steps * each > 60 * train.max_minutes:
        fitting = max(1, int((60 * train.max_minutes - fixed) / each)) if steps else 0
        return fitting, 60 * train.max_minutes
    return steps, fixed + steps * each


def _answers_do_not_fit(config: RunConfig, measured: Measurements) -> Finding | None:
    """Its remedy needs no trial, as their lengths have been measured."""
    cap, lengths = config.sampling.max_completion_length, measured.good_reply_tokens
    if not lengths or np.percentile(lengths, LONG_REPLY_PERCENTILE) <= cap:
        return None
    over = sum(length > cap for length in lengths) / len(lengths)
    enough = min(LONGEST_COMPLETION, 2 ** math.ceil(math.log2(max(lengths))))
    finding = cut_off(
        f"Good replies need up to {max(lengths)} tokens, and {over:.0%} of them are over the limit of {cap}."
    )
    fitting = sum(length <= enough for length in lengths)
    finding.remedy = f"Raise sampling.max_completion_length. At {enough}, {fitting} of the {len(lengths)} measured fit."
    finding.changes = {"sampling.max_completion_length": enough}
    return finding


def _nothing_to_imitate(config: RunConfig, log: Columns, measured: Measurements) -> Finding:
    tried = min(config.warm_start.tries, measured.train_size)
    return Finding(
        key="no_signal",
        title="The warm start finds no sample to imitate",
        evidence=f"In {tried} problems, no reply both ended and earned more than the mean reward of "
        f"{log.mean('reward'):z.3f}. If the whole search finds none, the run has no warm start.",
        remedy="",
    )


def _unparsed(log: Columns) -> Finding | None:
    parsed = log.mean("completions/parsed_ratio")
    if parsed >= PARSED_SHARE:
        return None
    return Finding(
        key="unparsed",
        title="Most replies are not in the task's form",
        evidence=f"Only {parsed:.0%} could be parsed, so GRPO would spend its first steps on the form.",
        remedy="",
    )


def _never_earned(name: str, layer: LayerSignal, groups: int) -> Finding | None:
    if layer.weight <= 0 or layer.group_std or layer.mean:
        return None
    return Finding(
        key=f"never_earned/{name}",
        title=f"The layer {name} does not steer",
        evidence=f"It gave {'no score' if layer.mean is None else '0'} to every reply in {groups} groups.",
        remedy="That is fine for a penalty. Otherwise try it on a good reply in the bench; if it scores that, the "
        "model needs a warm start or easier problems to find it.",
    )


def _tight_memory(report: Preflight) -> Finding | None:
    share = report.peak_memory_bytes / report.memory_total_bytes
    if share < MEMORY_SHARE:
        return None
    return out_of_memory(f"One step took {share:.0%} of it, and a step with longer replies will take more.")


def out_of_memory(evidence: str) -> Finding:
    remedy = "Close other programs, or take a smaller model, shorter replies or 4-bit quantisation."
    return Finding(key="memory", title="Memory is short", evidence=evidence, remedy=remedy)


def _bad_gradient(report: Preflight) -> Finding | None:
    if report.grad_norm is not None:
        return None
    return Finding(
        key="gradient",
        title="The update failed",
        evidence="Its gradient was infinite, so the step was skipped.",
        remedy="Check the scale of the rewards, or try another model.",
    )
