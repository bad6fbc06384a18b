"""A GRPO step's data: sample groups, score them, log them, and give each row its advantage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.rollouts.advantages import Floats, advantages, layer_scores
from engine.rollouts.collector import Actor, Group, add_group_layers, collect
from engine.rollouts.records import group_record
from engine.runs.files import append_record
from engine.runs.run import Run
from engine.seeds import derive_seed
from engine.task import Task
from engine.training.problems import problems_for_step


class Row(NamedTuple):
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    finished: bool
    advantage: float


class BatchSource:
    def __init__(self, run: Run, task: Task, actor: Actor) -> None:
        self.run, self.task, self.env, self.actor = run, task, task.env, actor
        self.steps = run.config.train.steps(task.env.train_size)

    def sample(self, steps_done: int) -> tuple[list[list[Row]], dict[str, float]]:
        """Each group's rows, and the step's metrics."""
        config, weights = self.run.config, self.task.weights
        self.task.scorer.progress = {"global_step": steps_done, "max_steps": self.steps}
        problems = problems_for_step(
            self.env, range(self.env.train_size), config.seed, "grpo", steps_done, config.train.prompts_per_step
        )
        seed = derive_seed(config.seed, "samples", steps_done)
        groups = collect(
            self.task,
            problems,
            self.actor,
            seed=seed,
            samples=config.sampling.num_generations,
            horizon=self.env.horizon,
        )
        for group in groups:
            add_group_layers(self.env, group)
        gains = advantages(groups, weights, config.train.scale_rewards)
        paired = list(zip(groups, gains.tolist(), strict=True))
        rows = [_rows(*pair) for pair in paired]
        record = {"step": steps_done + 1, "groups": [group_record(*pair, weights) for pair in paired]}
        offset = append_record(self.run.rollouts_log, record)
        return rows, self._metrics(groups, gains, [row for group in rows for row in group]) | {
            "rollouts_offset": offset
        }

    def _metrics(self, groups: list[Group], gains: Floats, rows: list[Row]) -> dict[str, float]:
        weights = self.task.weights
        totals = np.array([[rollout.total(weights) for rollout in group.rollouts] for group in groups])
        metrics = {
            "reward": totals.mean(),
            "reward_std": totals.std(axis=1, ddof=1).mean(),
            "frac_reward_zero_std": (gains == 0).all(axis=1).mean(),
            "completions/mean_length": np.mean([len(row.completion_ids) for row in rows]),
            "completions/clipped_ratio": np.mean([not row.finished for row in rows]),
            "prompts/mean_length": np.mean([len(row.prompt_ids) for row in rows]),
        }
        scores = np.ma.masked_invalid(layer_scores(groups, list(weights)))
        means, missing = scores.mean(axis=(0, 1)).filled(np.nan), scores.mask.sum(axis=(0, 1))
        for name, mean, count in zip(weights, means, missing, strict=True):
            metrics |= {f"rewards/{name}/mean": mean, f"rewards/{name}/missing": count}
        return {name: float(value) for name, value in metrics.items()}


def _rows(group: Group, gains: list[float]) -> list[Row]:
    return [
        Row(response.prompt_ids, response.completion_ids, response.reply.finished, gain)
        for rollout, gain in zip(group.rollouts, gains, strict=True)
        for _, response, _ in rollout.turns
    ]
