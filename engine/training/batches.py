"""A GRPO step's data: sample groups, score them, log them, and give each row its advantage."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.envs.contract import Problem
from engine.rollouts.advantages import advantages
from engine.rollouts.collector import Actor, Group, add_group_layers, collect
from engine.rollouts.records import group_record
from engine.runs.files import append_record
from engine.runs.run import Run
from engine.seeds import derive_seed
from engine.training.curriculum import Curriculum, Lesson
from engine.training.metrics import episode_metrics, own_curves, policy_metrics, update_metrics, without_signal
from engine.training.problems import problems_for_step


class Row(NamedTuple):
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    finished: bool
    advantage: float
    temperature: float
    logprobs: Sequence[float] = ()  # the sampler's, if they may differ from the trainer's


class BatchSource:
    def __init__(self, run: Run, curriculum: Curriculum, actor_at: Callable[[float], Actor]) -> None:
        """`actor_at` gives the policy at a temperature."""
        self.run, self.config, self.curriculum, self.actor_at = run, run.config, curriculum, actor_at

    def sample(self, steps_done: int, steps: int) -> tuple[list[list[Row]], dict[str, float]]:
        """Each group's rows, and the step's metrics."""
        train, lesson = self.config.train, self.curriculum.lesson_after(steps_done)
        weights = lesson.weights
        lesson.task.scorer.progress = {"global_step": steps_done, "max_steps": steps}
        problems = self._problems(lesson, "grpo", steps_done, train.prompts_per_step)
        groups = self._draw(lesson, problems, "samples", steps_done)
        metrics = policy_metrics(groups, weights) | own_curves(lesson.task.env, groups, weights)
        if lesson.span.horizon != 1:
            metrics |= episode_metrics(groups)
        if self.config.stages:
            metrics["stage"] = self.curriculum.number
        if self.config.stages or train.reward_schedules:
            metrics |= {f"rewards/{n}/weighted": w * metrics[f"rewards/{n}/mean"] for n, w in weights.items()}
        if train.max_resamples:
            metrics["groups/resampled"] = self._replace_wasted(lesson, groups, steps_done)
        metrics |= update_metrics(groups, weights, train.scale_rewards)
        paired = list(zip(groups, advantages(groups, weights, train.scale_rewards).tolist(), strict=True))
        record = {"step": steps_done + 1, "groups": [group_record(*pair, weights) for pair in paired]}
        metrics["rollouts_offset"] = append_record(self.run.rollouts_log, record)
        return [_rows(*pair) for pair in paired], metrics

    def _replace_wasted(self, lesson: Lesson, groups: list[Group], step: int) -> int:
        """Swap groups with no signal for fresh ones that have some. Returns how many prompts that took."""
        cap, tried = self.config.train.max_resamples, 0
        wasted = [place for place, is_wasted in enumerate(without_signal(groups, lesson.weights)) if is_wasted]
        spare = self._problems(lesson, "replacements", step, cap) if wasted else []
        while wasted and tried < cap:
            fresh = self._draw(lesson, spare[tried : tried + len(wasted)], "replacements", step, tried)
            tried += len(fresh)
            for group, is_wasted in zip(fresh, without_signal(fresh, lesson.weights), strict=True):
                if not is_wasted:
                    groups[wasted.pop()] = group
        return tried

    def _problems(self, lesson: Lesson, stream: str, step: int, count: int) -> list[Problem]:
        env = lesson.task.env
        problems = problems_for_step(env, range(env.train_size), self.config.seed, stream, step, count)
        return [lesson.span.start_of(problem) for problem in problems]

    def _draw(self, lesson: Lesson, problems: list[Problem], *seed_parts: str | int) -> list[Group]:
        groups = collect(
            lesson.task,
            problems,
            self.actor_at(lesson.temperature),
            seed=derive_seed(self.config.seed, *seed_parts),
            samples=self.config.sampling.num_generations,
            **lesson.span._asdict(),
        )
        for group in groups:
            add_group_layers(lesson.task.env, group)
        return groups


def _rows(group: Group, gains: list[float]) -> list[Row]:
    return [
        Row(each.prompt_ids, each.completion_ids, each.reply.finished, gain, each.temperature, each.logprobs)
        for rollout, gain in zip(group.rollouts, gains, strict=True)
        for _, each, _ in rollout.turns
    ]
