"""Findings: why a run is not learning, in plain words, each with a remedy.

They come from the ends of a run's logs alone, so a look costs the same at any length. Preflight shares the first two
checks, `no_signal` and `truncation`.
"""

from textwrap import shorten
from typing import Any

import numpy as np
from pydantic import BaseModel

from grpo_lab.config.run_config import RunConfig
from grpo_lab.evaluation.statistics import Interval, unpaired_interval
from grpo_lab.rollouts.records import reply_hash
from grpo_lab.runs.log_tail import Columns, read_columns
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.runs.run import Run

NO_SIGNAL_SHARE = 0.8
TRUNCATED_SHARE = 0.25
LONGEST_COMPLETION = 32_768
MIN_STEPS = 5
RECENT_STEPS = 20
TREND_STEPS = 200
COLLAPSED_SHARE = 0.9
HIGH_KL = 1.0  # nats a token
DRIFT_FACTOR, DRIFT_TOKENS = 2.0, 8


class Finding(BaseModel):
    key: str
    title: str
    evidence: str
    remedy: str
    changes: dict[str, Any] = {}  # the settings that apply the remedy, where it is one

    def __str__(self) -> str:
        flags = " ".join(f"--set {text}" for text in as_overrides(self.changes))
        return f"{self.title}. {self.evidence} {self.remedy}" + (f"\n    {flags}" if flags else "")


def as_overrides(changes: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in changes.items()]


def findings_of(run: Run) -> list[Finding]:
    """The findings that hold now."""
    log = read_columns(run.metrics_log())
    if log.rows < MIN_STEPS:
        return []
    steps = min(RECENT_STEPS, max(MIN_STEPS, log.rows // 2))
    found = [_collapse(run, log, steps)]
    for check in (no_signal, truncation, _kl_blow_up, _length_drift, _skipped_steps):
        found.append(check(run.config, log, steps))
    found.append(_overfitting(run, log))
    return [finding for finding in found if finding]


def no_signal(config: RunConfig, log: Columns, steps: int) -> Finding | None:
    """Over the last `steps` lines of a metrics log."""
    wasted = log.mean("groups/wasted_ratio" if log.has("groups/wasted_ratio") else "frac_reward_zero_std", steps)
    if not wasted >= NO_SIGNAL_SHARE:
        return None
    train, sampling = config.train, config.sampling
    changes: dict[str, Any] = {
        "train.max_resamples": min(4096, max(4 * train.prompts_per_step, 2 * train.max_resamples))
    }
    if sampling.temperature < 1:
        changes["sampling.temperature"] = 1.0
    elif sampling.num_generations < 16:
        changes["sampling.num_generations"] = 2 * sampling.num_generations
    return Finding(
        key="no_signal",
        title="Most groups teach nothing",
        evidence=f"In {wasted:.0%} of {steps * train.prompts_per_step:,} groups every reply got the same reward "
        f"(mean reward {log.mean('reward', steps):z.3f}), and GRPO learns only from differences within a group.",
        remedy="Sample more widely, and replace such groups with fresh prompts. If every reply fails, add a warm "
        "start or a layer that gives partial credit. If every reply succeeds, the problems are too easy.",
        changes=changes,
    )


def truncation(config: RunConfig, log: Columns, steps: int) -> Finding | None:
    cut, cap = log.mean("completions/clipped_ratio", steps), config.sampling.max_completion_length
    if not cut >= TRUNCATED_SHARE:
        return None
    return cut_off(f"{cut:.0%} of replies hit the limit of {cap} tokens.", cap * (4 if cut > 0.75 else 2))


def cut_off(evidence: str, enough: int) -> Finding:
    return Finding(
        key="truncation",
        title="Replies are cut off",
        evidence=evidence,
        remedy="Raise sampling.max_completion_length, or ask for shorter replies in the prompt.",
        changes={"sampling.max_completion_length": min(LONGEST_COMPLETION, enough)},
    )


def _collapse(run: Run, log: Columns, steps: int) -> Finding | None:
    shares: dict[float, float] = {}
    hashes = log.values("completions/commonest_hash")[-steps:].tolist()
    ratios = log.values("completions/commonest_ratio")[-steps:].tolist()
    for code, ratio in zip(hashes, ratios, strict=True):
        shares[code] = shares.get(code, 0.0) + ratio / steps
    code, share = max(shares.items(), key=lambda pair: pair[1])
    if not share >= COLLAPSED_SHARE:
        return None
    groups = (step_rollouts(run) or {"groups": []})["groups"]
    texts = {reply["text"] for group in groups for each in group["rollouts"] for reply in each["replies"]}
    quoted = [f": “{shorten(text, 80, placeholder='…')}”" for text in texts if reply_hash(text) == code]
    return Finding(
        key="collapse",
        title="The model gives one reply to everything",
        evidence=f"Over the last {steps} steps, {share:.0%} of all replies were the same{''.join(quoted[:1])}.",
        remedy="Lower the rate and raise the entropy bonus. Check in Evaluate whether a constant reply earns as "
        "much: if so, the reward does not pay for reading the prompt.",
        changes=_lower_learning_rate(run.config) | {"train.entropy_coef": max(0.05, 2 * run.config.train.entropy_coef)},
    )


def _kl_blow_up(config: RunConfig, log: Columns, steps: int) -> Finding | None:
    kl = float(np.median(log.values("kl")[-MIN_STEPS:]))  # one rare token can make a single step's huge
    if not kl > HIGH_KL:
        return None
    return Finding(
        key="kl",
        title="The model has run far from its start",
        evidence=f"KL is {kl:.3g} nats a token (the median of the last {MIN_STEPS} steps); steady runs stay "
        f"below {HIGH_KL:g}.",
        remedy="Read the newest replies. If they have degraded, lower the rate and raise β.",
        changes=_lower_learning_rate(config) | {"train.beta": max(0.04, 2 * config.train.beta)},
    )


def _length_drift(config: RunConfig, log: Columns, steps: int) -> Finding | None:
    first = float(log.means("completions/mean_length", 0, min(steps, log.rows - steps, 2 * MIN_STEPS)))
    last = log.mean("completions/mean_length", steps)
    if not (max(first, last) >= DRIFT_FACTOR * min(first, last) and abs(last - first) >= DRIFT_TOKENS):
        return None
    return Finding(
        key="length_drift",
        title=f"Replies have become much {'longer' if last > first else 'shorter'}",
        evidence=f"They averaged {first:.0f} tokens at first, and {last:.0f} over the last {steps} steps.",
        remedy="Read a few to see whether that is what you want. If a layer pays for length alone, fix it, add the "
        "length layer, or hold the model nearer its start.",
        changes={"train.beta": max(0.04, 2 * config.train.beta)},
    )


def _skipped_steps(config: RunConfig, log: Columns, steps: int) -> Finding | None:
    skipped = int(np.isnan(log.values("grad_norm")[-steps:]).sum()) if log.has("grad_norm") else 0
    if not skipped:
        return None
    return Finding(
        key="skipped_steps",
        title="Steps were skipped",
        evidence=f"{skipped} of the last {steps} steps had an infinite gradient, and changed nothing.",
        remedy="If it goes on, lower the rate, or set precision to fp32.",
        changes=_lower_learning_rate(config),
    )


def _overfitting(run: Run, log: Columns) -> Finding | None:
    checks = read_columns(run.validation_log)
    train = run.config.train
    measures_differ = run.config.has_curriculum or train.reward_schedules or train.horizon or train.discount < 1
    if checks.rows < 2 or measures_differ:
        return None
    step, mean, low, high = (float(checks.values(name)[-1]) for name in ("step", "gain", "gain_low", "gain_high"))
    rewards = log.values("reward")[: int(step)]
    span = min(TREND_STEPS, len(rewards) // 4)
    if span < MIN_STEPS:
        return None
    trained = unpaired_interval(rewards[-span:].tolist(), rewards[:span].tolist())
    if not (low <= 0 < trained.low and high < trained.low):
        return None
    return Finding(
        key="overfitting",
        title="Training reward rises, but held-out reward does not",
        evidence=f"By step {step:.0f}, training reward changed by {trained}, and validation reward by "
        f"{Interval(mean=mean, low=low, high=high)}.",
        remedy="The model is learning these problems and not the task. Add more varied ones or train for fewer "
        "steps, and compare the best checkpoint with the last in Evaluate.",
        changes={"train.max_steps": max(1, int(step) // 2)},
    )


def _lower_learning_rate(config: RunConfig) -> dict[str, float]:
    return {"train.learning_rate": float(f"{config.train.learning_rate / 3:.2g}")}
