"""Preflight: will this run learn, will it fit, and how long will it take? Judges what a dry run measured."""

import math
from pathlib import Path
from statistics import median

import numpy as np
from pydantic import BaseModel

from grpo_lab.config.backends import process_count
from grpo_lab.config.run_config import RunConfig
from grpo_lab.diagnosis.findings import Finding, cut_off, no_signal, truncation
from grpo_lab.runs.log_tail import Columns, read_columns
from grpo_lab.runs.run import Run

GROUPS = 8
WARM_START_STEPS = 3
PARSED_SHARE = 0.5
MEMORY_SHARE = 0.85
LONG_REPLY_PERCENTILE = 90
SUGGESTED_WARM_START = 200


class Measurements(BaseModel):
    """What the dry run's logs do not hold."""

    loading_seconds: float
    evaluation_seconds: float
    validation_seconds: float
    train_size: int
    has_demonstrations: bool
    good_reply_tokens: list[int]
    memory_total_bytes: int


class LayerSignal(BaseModel):
    weight: float
    mean: float | None
    group_std: float
    advantage_share: float | None


class Preflight(BaseModel):
    groups: int
    samples: int
    before_warm_start: bool  # the replies are not yet those that GRPO will meet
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
    steps: int
    step_seconds: float
    projected_seconds: float
    setup: dict[str, str]
    notes: list[str]
    findings: list[Finding] = []

    def verdict(self) -> str:
        if self.findings:
            return f"{len(self.findings)} problem{'s' * (len(self.findings) > 1)} to look at before you start."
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
            "batch_size": max(1, warm_start.batch_size // machines),
        },
        "backend": {"machines": 1, "processes": process_count(config)},
    }
    if process_count(config) == 1:
        changes["backend"]["parallel"] = "auto"
    return config.model_copy(
        update={name: getattr(config, name).model_copy(update=own) for name, own in changes.items()}
    )


def judge(config: RunConfig, dry_run: Run, peak_resident_bytes: int) -> Preflight:
    measured = Measurements.model_validate_json(measurements_file(dry_run).read_bytes())
    log, status, updates = read_columns(dry_run_log(dry_run)), dry_run.status(), dry_run.metrics()
    warm_times = [record["step_time"] for record in dry_run.metrics("warm_start")]
    before_warm_start = config.warm_start.steps > WARM_START_STEPS
    step_seconds = updates[-1 if before_warm_start else 0]["step_time"]
    steps, seconds = _projection(config, measured, step_seconds, median(warm_times or [0]))
    report = Preflight(
        groups=log.rows * dry_run.config.train.prompts_per_step,
        samples=config.sampling.num_generations,
        before_warm_start=before_warm_start,
        layers={name: _signal(log, name, weight) for name, weight in dry_run.config.weights.items()},
        no_signal_share=log.mean("frac_reward_zero_std"),
        parsed_share=log.mean("completions/parsed_ratio"),
        truncated_share=log.mean("completions/clipped_ratio"),
        prompt_tokens_mean=log.mean("prompts/mean_length"),
        prompt_tokens_max=int(log.values("prompts/max_length").max()),
        completion_tokens_mean=log.mean("completions/mean_length"),
        grad_norm=updates[0]["grad_norm"],
        peak_memory_bytes=(status.setup["device"] == "cuda" and status.progress.gpu_memory_bytes)
        or peak_resident_bytes,
        memory_total_bytes=measured.memory_total_bytes,
        steps=steps,
        step_seconds=step_seconds,
        projected_seconds=seconds,
        setup=status.setup,
        notes=status.notes,
    )
    found = [_answers_do_not_fit(config, measured)]
    if not report.before_warm_start:
        flat = no_signal(config, log, log.rows)
        found = [found[0] or truncation(config, log, log.rows), flat, _unparsed(report, measured)]
        if not flat:
            found += [_never_earned(name, layer, report.groups) for name, layer in report.layers.items()]
    report.findings = [each for each in (*found, _tight_memory(config, report), _bad_gradient(report)) if each]
    return report


def _signal(log: Columns, name: str, weight: float) -> LayerSignal:
    mean, spread, share = (log.mean(f"rewards/{name}/{part}") for part in ("mean", "group_std", "advantage_share"))
    return LayerSignal(
        weight=weight,
        mean=None if math.isnan(mean) else mean,
        group_std=spread,
        advantage_share=None if math.isnan(share) else share,
    )


def _projection(config: RunConfig, measured: Measurements, step: float, warm_step: float) -> tuple[int, float]:
    """GRPO steps, and seconds for the whole run."""
    train = config.train
    fixed = measured.loading_seconds + config.warm_start.steps * warm_step
    fixed += measured.evaluation_seconds + measured.validation_seconds
    each = step + (measured.validation_seconds / train.eval_steps if train.eval_steps else 0)
    steps = train.steps(measured.train_size)
    if train.max_minutes and fixed + steps * each > 60 * train.max_minutes:
        return max(1, int((60 * train.max_minutes - fixed) / each)), 60 * train.max_minutes
    return steps, fixed + steps * each


def _answers_do_not_fit(config: RunConfig, measured: Measurements) -> Finding | None:
    cap, lengths = config.sampling.max_completion_length, measured.good_reply_tokens
    if not lengths or np.percentile(lengths, LONG_REPLY_PERCENTILE) <= cap:
        return None
    over = sum(length > cap for length in lengths) / len(lengths)
    evidence = f"Good replies need up to {max(lengths)} tokens, and {over:.0%} of them are over the limit of {cap}."
    return cut_off(evidence, 2 ** math.ceil(math.log2(max(lengths))))


def _unparsed(report: Preflight, measured: Measurements) -> Finding | None:
    if report.parsed_share >= PARSED_SHARE:
        return None
    remedy, changes = "Show an example in the prompt, or add demonstrations and a warm start.", {}
    if measured.has_demonstrations:
        remedy, changes = "Teach the form with a warm start.", {"warm_start.steps": SUGGESTED_WARM_START}
    return Finding(
        key="unparsed",
        title="Most replies are not in the task's form",
        evidence=f"Only {report.parsed_share:.0%} could be parsed, so GRPO would spend its first steps on the form.",
        remedy=remedy,
        changes=changes,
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


def _tight_memory(config: RunConfig, report: Preflight) -> Finding | None:
    share = report.peak_memory_bytes / report.memory_total_bytes
    if share < MEMORY_SHARE:
        return None
    return out_of_memory(config, f"One step took {share:.0%} of it, and a step with longer replies will take more.")


def out_of_memory(config: RunConfig, evidence: str) -> Finding:
    remedy = "Turn gradient checkpointing on."
    changes: dict[str, object] = {"gradient_checkpointing": "on"}
    if config.gradient_checkpointing == "on":
        remedy = "Take fewer samples a prompt, or a smaller model."
        changes = {"sampling.num_generations": max(2, config.sampling.num_generations // 2)}
    return Finding(key="memory", title="Memory is short", evidence=evidence, remedy=remedy, changes=changes)


def _bad_gradient(report: Preflight) -> Finding | None:
    if report.grad_norm is not None:
        return None
    return Finding(
        key="gradient",
        title="The update failed",
        evidence="Its gradient was infinite, so the step was skipped.",
        remedy="Train in full precision.",
        changes={"precision": "fp32"},
    )
