"""A GRPO step's data: sample groups, score them, log them, and give each row its advantage."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.envs.contract import Problem
from engine.rollouts.advantages import advantages
from engine.rollouts.collector import Actor, Group, add_group_layers, collect
from engine.rollouts.records import group_record
from engine.runs.files import append_record
from engine.runs.run import Run
from engine.seeds import derive_seed
from engine.task import Task
from engine.training.metrics import policy_metrics, update_metrics, without_signal
from engine.training.problems import problems_for_step


class Row(NamedTuple):
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    finished: bool
    advantage: float


class BatchSource:
    def __init__(self, run: Run, task: Task, actor: Actor) -> None:
        self.run, self.config, self.task, self.env, self.actor = run, run.config, task, task.env, actor

    def sample(self, steps_done: int, steps: int) -> tuple[list[list[Row]], dict[str, float]]:
        """Each group's rows, and the step's metrics."""
        train, weights = self.config.train, self.task.weights
        self.task.scorer.progress = {"global_step": steps_done, "max_steps": steps}
        groups = self._draw(self._problems("grpo", steps_done, train.prompts_per_step), "samples", steps_done)
        metrics = policy_metrics(groups, weights)
        if train.max_resamples:
            metrics["groups/resampled"] = self._replace_wasted(groups, steps_done)
        metrics |= update_metrics(groups, weights, train.scale_rewards)
        paired = list(zip(groups, advantages(groups, weights, train.scale_rewards).tolist(), strict=True))
        record = {"step": steps_done + 1, "groups": [group_record(*pair, weights) for pair in paired]}
        metrics["rollouts_offset"] = append_record(self.run.rollouts_log, record)
        return [_rows(*pair) for pair in paired], metrics

    def _replace_wasted(self, groups: list[Group], step: int) -> int:
        """Swap groups with no signal for fresh ones that have some. Returns how many prompts that took."""
        weights, cap, tried = self.task.weights, self.config.train.max_resamples, 0
        wasted = [place for place, is_wasted in enumerate(without_signal(groups, weights)) if is_wasted]
        spare = self._problems("replacements", step, cap) if wasted else []
        while wasted and tried < cap:
            fresh = self._draw(spare[tried : tried + len(wasted)], "replacements", step, tried)
            tried += len(fresh)
            for group, is_wasted in zip(fresh, without_signal(fresh, weights), strict=True):
                if not is_wasted:
                    groups[wasted.pop()] = group
        return tried

    def _problems(self, stream: str, step: int, count: int) -> list[Problem]:
        return problems_for_step(self.env, range(self.env.train_size), self.config.seed, stream, step, count)

    def _draw(self, problems: list[Problem], *seed_parts: str | int) -> list[Group]:
        seed, samples = derive_seed(self.config.seed, *seed_parts), self.config.sampling.num_generations
        groups = collect(self.task, problems, self.actor, seed=seed, samples=samples, horizon=self.env.horizon)
        for group in groups:
            add_group_layers(self.env, group)
        return groups


def _rows(group: Group, gains: list[float]) -> list[Row]:
    return [
        Row(response.prompt_ids, response.completion_ids, response.reply.finished, gain)
        for rollout, gain in zip(group.rollouts, gains, strict=True)
        for _, response, _ in rollout.turns
    ]
