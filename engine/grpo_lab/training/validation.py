"""Checks on validation problems during training: the warm start's loss, and GRPO's reward.

The reward is the run's own, whatever the stage. A curriculum's threshold gets a second one, of its present lesson.
"""

import time
from typing import Any

import torch

from grpo_lab.config.sections import Eval
from grpo_lab.core.files import append_record, read_records, rewind_log
from grpo_lab.evaluation.held_out import HeldOut, usable_size
from grpo_lab.evaluation.statistics import difference
from grpo_lab.evaluation.trials import ScoresSeen
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.lineage import inherited_rows
from grpo_lab.runs.run import Run
from grpo_lab.training.grpo import Grpo
from grpo_lab.training.losses import TrainingRow
from grpo_lab.training.sft import Sft


def validation_size(task: Task, most: int) -> int:
    """During GRPO; 0 if it does not validate."""
    config = task.config
    most = min(most, config.eval.episodes, config.eval.validation_episodes)
    return usable_size(task, "validation", most) if config.train.eval_steps else 0


class LossValidator:
    """A loss needs one forward pass and no sampling, and moves long before any reply is wholly right."""

    def __init__(self, run: Run, task: Task, sft: Sft) -> None:
        self.log, self.sft, self.settings = run.warm_start_validation_log, sft, run.config.warm_start
        rewind_log(self.log, max(run.checkpoints("warm_start"), default=0))
        self.last_step = max((record["step"] for record, _ in read_records(self.log)), default=0)
        self.rows: list[TrainingRow] = []
        size = usable_size(task, "validation", run.config.eval.validation_episodes)
        if size:
            for problem in HeldOut(task, Eval(episodes=size, split="validation")).states:
                self.rows += sft.demonstrate(problem)

    def is_due(self, step: int, steps: int) -> bool:
        return bool(self.rows) and step != self.last_step and (step >= steps or step % self.settings.eval_steps == 0)

    @torch.no_grad()
    def validate(self, step: int) -> dict[str, float]:
        began, total = time.perf_counter(), 0.0
        size = self.settings.batch_size  # which fitted with its gradient
        for start in range(0, len(self.rows), size):
            rows = self.rows[start : start + size]
            prompts, replies = [row.prompt_ids for row in rows], [row.completion_ids for row in rows]
            total -= completion_logprobs(self.sft.policy, prompts, replies)[0].sum().item()
        loss = total / sum(row.loss_tokens for row in self.rows)
        append_record(self.log, {"step": step, "loss": loss, "seconds": time.perf_counter() - began})
        self.last_step = step
        return {"loss": loss}


class RewardValidator:
    def __init__(self, run: Run, task: Task, grpo: Grpo, size: int) -> None:
        assert grpo.curriculum
        self.log, self.task, self.actor_at, self.curriculum = run.validation_log, task, grpo.actor_at, grpo.curriculum
        rewind_log(self.log, run.saved_step())
        records = [record for record, _ in read_records(self.log)]
        self.last_step = records[-1]["step"] if records else None
        self.start_totals: list[float] | None = records[0]["totals"] if records else None
        size = len(self.start_totals) if self.start_totals else size  # a resume keeps the same problems
        self.trained_on = inherited_rows(run) if run.check_format() > 1 else set()
        settings = Eval(episodes=size, split="validation", seed=task.config.eval.seed)
        self.held_out = HeldOut(task, settings, self.trained_on)
        self.held_out.seen = ScoresSeen.model_validate(records[-1].get("scores_seen", [{}])[0] if records else {})

    def is_due(self, step: int, steps: int) -> bool:
        is_an_end = step >= steps or self.curriculum.ends_a_stage(step)
        return step != self.last_step and (is_an_end or step % self.task.config.train.eval_steps == 0)

    def validate(self, step: int) -> dict[str, float]:
        """Logs a line, and returns its means."""
        began = time.perf_counter()
        config = self.task.config
        temperature = 0.0 if config.eval.greedy_validation else config.sampling.temperature
        trial = self.held_out.trial(self.actor_at(temperature))
        layers = {f"rewards/{name}/mean": mean for name, mean in trial.score.layers.items() if mean is not None}
        means = {"reward": trial.score.mean, **layers}
        record: dict[str, Any] = {"step": step, **means}
        record["scores_seen"] = [self.held_out.seen.model_dump(mode="json")]  # in a list, which charts pass over
        if self.start_totals is None:
            record["totals"] = self.start_totals = trial.totals
        else:
            gain = difference(trial.totals, self.start_totals, self.task.env.repeatable)
            record |= {"gain": gain.mean, "gain_low": gain.low, "gain_high": gain.high}
        if self.curriculum.threshold is not None:
            record["lesson_reward"] = self._lesson_reward()
            self.curriculum.consider(step, record["lesson_reward"])
        append_record(self.log, record | {"seconds": time.perf_counter() - began})
        self.last_step = step
        return means

    def _lesson_reward(self) -> float:
        task, weights, span, temperature = self.curriculum.lesson()
        lesson = HeldOut(task, self.held_out.settings, self.trained_on)
        lesson.seen = self.held_out.seen.model_copy(deep=True)
        if task is not self.task:  # other problems, under the same layers
            lesson.seen.problems = {}
        return lesson.lesson_reward(self.actor_at(temperature), weights, span)
