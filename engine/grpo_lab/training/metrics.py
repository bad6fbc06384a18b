"""What a GRPO step's groups say about the run, as the numbers of its line in the metrics log."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from grpo_lab.envs.contract import Environment
from grpo_lab.evaluation.trials import ScoresSeen
from grpo_lab.rewards.registry import BUILT_IN
from grpo_lab.rollouts.collector import Group, Turn
from grpo_lab.rollouts.records import reply_hash
from grpo_lab.training.advantages import advantage_shares, advantages, layer_scores, layer_spreads


def policy_metrics(groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, float]:
    """Of a step's first draw, as replacing groups would bias them."""
    totals = np.array(group_totals(groups, weights))
    turns = [turn for group in groups for rollout in group.rollouts for turn in rollout.turns]
    responses = [turn.response for turn in turns]
    ((commonest, repeats),) = Counter(each.reply.text for each in responses).most_common(1)
    metrics = {
        "reward": totals.mean(),
        "reward_std": totals.std(axis=1, ddof=1).mean(),
        "frac_reward_zero_std": np.mean(without_signal(groups, weights)),
        "completions/mean_length": np.mean([len(each.completion_ids) for each in responses]),
        "completions/clipped_ratio": np.mean([not each.reply.finished for each in responses]),
        "completions/parsed_ratio": np.mean([_is_parsed(turn) for turn in turns]),
        "completions/commonest_ratio": repeats / len(responses),
        "completions/commonest_hash": reply_hash(commonest),
        "prompts/mean_length": np.mean([len(each.prompt_ids) for each in responses]),
        "prompts/max_length": max(len(each.prompt_ids) for each in responses),
    }
    scores = layer_scores(groups, list(weights))
    by_layer = {
        "mean": scores.mean(axis=(0, 1)).filled(np.nan),
        "missing": scores.mask.sum(axis=(0, 1)),
        "group_std": layer_spreads(groups, list(weights)),
    }
    for measure, values in by_layer.items():
        metrics |= {f"rewards/{name}/{measure}": value for name, value in zip(weights, values, strict=True)}
    return {name: float(value) for name, value in metrics.items()}


def episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "episodes/mean_turns": float(np.mean([len(rollout.turns) for rollout in rollouts])),
        "episodes/outgrew_context": sum(rollout.outgrew_context for rollout in rollouts),
    }


def own_curves(env: Environment, groups: Sequence[Group], weights: Mapping[str, float]) -> dict[str, float]:
    """The environment's, and each task's in a mix."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    curves = dict(env.curves([turn.outcome for rollout in rollouts for turn in rollout.turns]))
    totals = [total for group in group_totals(groups, weights) for total in group]
    for task in dict.fromkeys(rollout.task for rollout in rollouts if rollout.task):
        own = [rollout for rollout in rollouts if rollout.task == task]
        curves[f"Reward by task/{task}"] = fmean(
            total for total, each in zip(totals, rollouts, strict=True) if each.task == task
        )
        curves[f"Tokens by task/{task}"] = fmean(
            len(turn.response.completion_ids) for each in own for turn in each.turns
        )
    return {f"curves/{name}": float(value) for name, value in curves.items()}


def update_metrics(groups: Sequence[Group], weights: Mapping[str, float], scale: str) -> dict[str, float]:
    """Of the groups that are trained on."""
    shares = zip(weights, advantage_shares(groups, weights, scale).tolist(), strict=True)
    wasted = {"groups/wasted_ratio": float(np.mean(without_signal(groups, weights)))}
    return wasted | {f"rewards/{name}/advantage_share": share for name, share in shares}


def without_signal(groups: Sequence[Group], weights: Mapping[str, float]) -> list[bool]:
    return (advantages(groups, weights, "none") == 0).all(axis=1).tolist()


def group_totals(groups: Sequence[Group], weights: Mapping[str, float]) -> list[list[float]]:
    """With missing scores counted as in evaluation, so that the curve does not rise as replies go unscored."""
    return ScoresSeen().totals([[rollout.layers for rollout in group.rollouts] for group in groups], weights)


def _is_parsed(turn: Turn) -> bool:
    """The environment understood the reply, and every layer that checks its form passed it."""
    scores = [score for name, score in turn.outcome.layers.items() if name in BUILT_IN and BUILT_IN[name].checks_form]
    return bool(turn.outcome.action) and all(score in (1, None) for score in scores)
