"""A GRPO step's data: sample groups, score them, log them, and give each row its advantage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from engine.envs.contract import Environment, prompt_text
from engine.rollouts.advantages import Floats, advantages, layer_scores
from engine.rollouts.collector import Actor, Group, add_group_layers, collect
from engine.runs.files import append_record
from engine.runs.run import Run
from engine.seeds import derive_seed
from engine.training.problems import problems_for_step


class Row(NamedTuple):
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    finished: bool
    advantage: float


class BatchSource:
    def __init__(self, run: Run, env: Environment, actor: Actor) -> None:
        self.run, self.config, self.env, self.actor = run, run.config, env, actor

    def sample(self, steps_done: int) -> tuple[list[list[Row]], dict[str, float]]:
        """Each group's rows, and the step's metrics."""
        config = self.config
        problems = problems_for_step(self.env, config.seed, "grpo", steps_done, config.train.prompts_per_step)
        seed = derive_seed(config.seed, "samples", steps_done)
        groups = collect(self.env, problems, self.actor, seed=seed, samples=config.sampling.num_generations)
        for group in groups:
            add_group_layers(self.env, group)
        gains = advantages(groups, config.rewards, config.train.scale_rewards)
        paired = list(zip(groups, gains.tolist(), strict=True))
        rows = [_rows(*pair) for pair in paired]
        record = {"step": steps_done + 1, "groups": [self._record(*pair) for pair in paired]}
        offset = append_record(self.run.rollouts_log, record)
        return rows, self._metrics(groups, gains, [row for group in rows for row in group]) | {
            "rollouts_offset": offset
        }

    def _metrics(self, groups: list[Group], gains: Floats, rows: list[Row]) -> dict[str, float]:
        weights = self.config.rewards
        totals = np.array([[rollout.total(weights) for rollout in group.rollouts] for group in groups])
        metrics = {
            "reward": totals.mean(),
            "reward_std": totals.std(axis=1, ddof=1).mean(),
            "frac_reward_zero_std": (gains == 0).all(axis=1).mean(),
            "completions/mean_length": np.mean([len(row.completion_ids) for row in rows]),
            "completions/clipped_ratio": np.mean([not row.finished for row in rows]),
            "prompts/mean_length": np.mean([len(row.prompt_ids) for row in rows]),
        }
        means = np.ma.masked_invalid(layer_scores(groups, list(weights))).mean(axis=(0, 1)).filled(np.nan)
        metrics |= {f"rewards/{name}/mean": mean for name, mean in zip(weights, means, strict=True)}
        return {name: float(value) for name, value in metrics.items()}

    def _record(self, group: Group, gains: list[float]) -> dict[str, Any]:
        return {
            "seed": group.problem.seed,
            "history": [reply.text for reply in group.problem.history],
            "prompt": prompt_text(group.rollouts[0].turns[0].prompt),
            "rollouts": [
                {
                    "replies": [vars(turn.response.reply) for turn in rollout.turns],
                    "layers": rollout.layers,
                    "total": rollout.total(self.config.rewards),
                    "advantage": gain,
                }
                for rollout, gain in zip(group.rollouts, gains, strict=True)
            ],
        }


def _rows(group: Group, gains: list[float]) -> list[Row]:
    return [
        Row(response.prompt_ids, response.completion_ids, response.reply.finished, gain)
        for rollout, gain in zip(group.rollouts, gains, strict=True)
        for _, response, _ in rollout.turns
    ]
