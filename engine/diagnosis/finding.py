"""A problem in plain words, and the two that preflight and a live run both look for."""

from typing import Any

from pydantic import BaseModel

from engine.config import RunConfig
from engine.runs.log_tail import Columns

NO_SIGNAL_SHARE = 0.8
TRUNCATED_SHARE = 0.25
LONGEST_COMPLETION = 32_768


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
