"""Held-out checks during GRPO, on validation problems and sampled as in training, so they share its chart.

The measure is the run's own, whatever the stage. A curriculum's threshold gets a second one, of its present lesson.
"""

import time
from typing import Any

from grpo_lab.config.sections import Eval
from grpo_lab.core.files import append_record, read_records, rewind_log
from grpo_lab.evaluation.held_out import HeldOut, usable_size
from grpo_lab.evaluation.statistics import difference
from grpo_lab.evaluation.trials import ScoresSeen
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.lineage import inherited_rows
from grpo_lab.runs.run import Run
from grpo_lab.training.grpo import Grpo


def validation_size(task: Task, most: int) -> int:
    """0 if the run does not validate."""
    config = task.config
    most = min(most, config.eval.episodes, config.eval.validation_episodes)
    return usable_size(task, "validation", most) if config.train.eval_steps else 0


class Validator:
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
        trial = self.held_out.trial(self.actor_at(self.task.config.sampling.temperature))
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
