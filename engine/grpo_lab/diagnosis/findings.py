"""Findings: why a run is not learning, in plain words, each with a remedy.

They come from the ends of a run's logs alone, so a look costs the same at any length. Preflight shares two of the
checks, `no_signal` and `truncation`, and tries their remedies. Here nothing can be tried, so a costly change is offered
only where the logs leave it a chance.
"""

from textwrap import shorten
from typing import Any

import numpy as np
from pydantic import BaseModel

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import WarmStart
from grpo_lab.envs.contract import Environment
from grpo_lab.envs.dataset.options import NONE, DatasetOptions
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.evaluation.statistics import Interval, unpaired_interval
from grpo_lab.rewards.registry import BUILT_IN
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
PARSED_SHARE = 0.5
FAILING_SCORE, SOLVED_SCORE = 0.1, 0.8
SUGGESTED_WARM_START = 200
ALL_WEIGHTS_WARM_RATE = 5e-5
OVERFITTED_FACTOR, OVERFITTED_NATS = 1.5, 0.05
DRIFT_FACTOR, DRIFT_TOKENS = 2.0, 8
ENDED_REPLIES = 20  # enough to say that ending does not pay

Remedy = tuple[str, dict[str, Any]]  # in words, and as settings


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
    found = [*_warm_start_findings(run), *_grpo_findings(run)]
    return [finding for finding in found if finding]


def _grpo_findings(run: Run) -> list[Finding | None]:
    log = read_columns(run.metrics_log())
    if log.rows < MIN_STEPS:
        return []
    config, steps = run.config, min(RECENT_STEPS, max(MIN_STEPS, log.rows // 2))
    flat, cut = no_signal(log, steps, steps * config.train.prompts_per_step), truncation(config, log, steps)
    if flat:
        flat.remedy, flat.changes = _no_signal_remedy(config, log, steps)
    if cut:
        cut.remedy, cut.changes = _truncation_remedy(config, log, steps, flat)
    others = [check(config, log, steps) for check in (_kl_blow_up, _length_drift, _skipped_steps)]
    return [_collapse(run, log, steps), flat, cut, *others, _overfitting(run, log)]


def no_signal(log: Columns, steps: int, groups: int) -> Finding | None:
    """Over the last `steps` lines of a metrics log. It has no remedy yet."""
    wasted = _wasted_share(log, steps)
    if not wasted >= NO_SIGNAL_SHARE:
        return None
    return Finding(
        key="no_signal",
        title="Most groups teach nothing",
        evidence=f"In {wasted:.0%} of {groups:,} groups every reply got the same reward "
        f"(mean reward {log.mean('reward', steps):z.3f}), and GRPO learns only from differences within a group.",
        remedy="",
    )


def truncation(config: RunConfig, log: Columns, steps: int) -> Finding | None:
    """It has no remedy yet."""
    cut, cap = log.mean("completions/clipped_ratio", steps), config.sampling.max_completion_length
    if not cut >= TRUNCATED_SHARE:
        return None
    return cut_off(f"{cut:.0%} of replies hit the limit of {cap} tokens.")


def cut_off(evidence: str) -> Finding:
    return Finding(key="truncation", title="Replies are cut off", evidence=evidence, remedy="")


def warm_start_changes(config: RunConfig) -> dict[str, Any]:
    changes: dict[str, Any] = {"warm_start.steps": SUGGESTED_WARM_START}
    if config.warm_start.source != "demonstrations":
        changes["warm_start.source"] = "demonstrations"
    if config.lora.all_weights and config.warm_start.learning_rate == WarmStart().learning_rate:  # an adapter's
        changes["warm_start.learning_rate"] = ALL_WEIGHTS_WARM_RATE
    return changes


def more_resamples(config: RunConfig) -> dict[str, Any]:
    train = config.train
    return {"train.max_resamples": min(4096, max(4 * train.prompts_per_step, 2 * train.max_resamples))}


def longer_limit(config: RunConfig, cut_share: float) -> int:
    return min(LONGEST_COMPLETION, config.sampling.max_completion_length * (4 if cut_share > 0.75 else 2))


def _wasted_share(log: Columns, steps: int) -> float:
    return log.mean("groups/wasted_ratio" if log.has("groups/wasted_ratio") else "frac_reward_zero_std", steps)


def _no_signal_remedy(config: RunConfig, log: Columns, steps: int) -> Remedy:
    heaviest = max(config.weights, key=lambda name: config.weights[name], default="")
    score = log.mean(f"rewards/{heaviest}/mean", steps)
    is_failing = score <= FAILING_SCORE or log.mean("completions/parsed_ratio", steps) < PARSED_SHARE
    if is_failing and _could_be_taught(config):
        remedy = "The model seldom finds a right reply by itself, so show it some first, in a warm start."
        return remedy, warm_start_changes(config)
    if heaviest in BUILT_IN and score >= SOLVED_SCORE:
        return "The model gets most of these right, so GRPO has little left to teach. Stop, or add harder problems.", {}
    if config.sampling.temperature < 1:
        return "Sample more widely, which costs nothing.", {"sampling.temperature": 1.0}
    if _wasted_share(log, steps) < 1:
        return "Some prompts do give signal, so replace the others with fresh ones.", more_resamples(config)
    remedy = (
        "No group had any signal, so more samples or prompts would only cost more. If every reply fails, add right "
        "replies to warm-start on, a layer that gives part credit, or easier problems. If every reply succeeds, the "
        "problems are too easy."
    )
    return remedy, {}


def _could_be_taught(config: RunConfig) -> bool:
    """It has right replies, as far as its settings show, and has not been shown them."""
    if config.warm_start.steps and config.warm_start.source == "demonstrations":
        return False
    options, kind = config.env, ENVIRONMENTS[config.env.name]
    if isinstance(options, DatasetOptions):
        has_column = any(name not in (None, NONE) for name in (options.answer_column, options.demonstration_column))
        return has_column or any(BUILT_IN[name].needs_answer for name in config.weights if name in BUILT_IN)
    is_built_in = options.name not in ("python", "openenv")  # a person's own would have to be started to ask it
    return is_built_in and kind.demonstration is not Environment.demonstration


def _truncation_remedy(config: RunConfig, log: Columns, steps: int, flat: Finding | None) -> Remedy:
    cut = log.mean("completions/clipped_ratio", steps)
    if flat and "warm_start.steps" in flat.changes:
        return "The warm start also teaches where a reply ends. Preflight says whether the right replies fit.", {}
    ended = (1 - cut) * steps * config.train.prompts_per_step * config.sampling.num_generations
    if _wasted_share(log, steps) == 1 and ended >= ENDED_REPLIES:
        return f"The {ended:,.0f} replies that ended earned no more than the rest, so a higher limit is no cure.", {}
    remedy = "Raise sampling.max_completion_length, or ask for shorter replies in the prompt."
    return remedy, {"sampling.max_completion_length": longer_limit(config, cut)}


def _warm_start_findings(run: Run) -> list[Finding | None]:
    log = read_columns(run.metrics_log("warm_start"))
    if log.rows < RECENT_STEPS:
        return []
    return [_warm_start_is_stuck(run.config, log), _warm_start_overfits(run)]


def _warm_start_is_stuck(config: RunConfig, log: Columns) -> Finding | None:
    span = min(TREND_STEPS, log.rows // 2)
    losses, skipped = log.values("loss"), int(np.isnan(log.values("grad_norm")[-span:]).sum())
    if skipped > span / 2:
        evidence = f"{skipped} of its last {span} steps had an infinite gradient, and changed nothing."
    else:
        first, last = (part[~np.isnan(part)].tolist() for part in (losses[:MIN_STEPS], losses[-span:]))
        if min(len(first), len(last)) < 2 or not unpaired_interval(last, first).low > 0:
            return None
        evidence = f"Its loss rose from {np.mean(first):.3g} to {np.mean(last):.3g} over the last {span} steps."
    return Finding(
        key="warm_start_diverges",
        title="The warm start is getting worse",
        evidence=evidence,
        remedy="Lower its rate.",
        changes={"warm_start.learning_rate": float(f"{config.warm_start.learning_rate / 10:.2g}")},
    )


def _warm_start_overfits(run: Run) -> Finding | None:
    checks = read_columns(run.warm_start_validation_log)
    losses, steps = checks.values("loss"), checks.values("step")
    if np.isnan(losses).all():
        return None
    best = int(np.nanargmin(losses))
    if not losses[-1] > max(OVERFITTED_FACTOR * losses[best], losses[best] + OVERFITTED_NATS):
        return None
    return Finding(
        key="warm_start_overfitting",
        title="The warm start has gone past its best",
        evidence=f"Its validation loss was {losses[best]:.3g} at step {steps[best]:.0f}, and {losses[-1]:.3g} at step "
        f"{steps[-1]:.0f}.",
        remedy="It is learning these rows by heart. Add more varied ones, or take fewer steps.",
        changes={"warm_start.steps": int(steps[best])},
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
