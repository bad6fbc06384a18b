"""What each step trains on: its problems and its stage's settings, at the difficulty that the run has reached.

Each change is a line in the run's curriculum log, which is all that a resume needs.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import NamedTuple

from grpo_lab.config.sections import Stage
from grpo_lab.core.files import append_record, read_records, rewind_log
from grpo_lab.core.seeds import derive_seed, seeded
from grpo_lab.envs.contract import Environment, Problem
from grpo_lab.rollouts.task import Span, Task
from grpo_lab.runs.run import Run
from grpo_lab.training.schedule import Schedule


class Lesson(NamedTuple):
    task: Task  # at its difficulty
    weights: dict[str, float]
    span: Span
    temperature: float


def problems_for_step(
    env: Environment, pool: Sequence[int], seed: int, stream: str, step: int, count: int
) -> list[Problem]:
    """From (seed, step) alone, with `step` counted from 0."""
    numbers = range(step * count, (step + 1) * count)
    return [env.problem("train", pool[place_in_epochs(len(pool), seed, stream, number)]) for number in numbers]


def place_in_epochs(size: int, seed: int, stream: str, number: int) -> int:
    """Of the draw with this number. Each epoch visits all `size` places once, in a fresh order."""
    epoch, place = divmod(number, size)
    return _shuffled(size, derive_seed(seed, stream, epoch))[place]


@lru_cache(maxsize=4)
def _shuffled(size: int, seed: int) -> list[int]:
    return seeded(seed).sample(range(size), size)


def stage_plan(task: Task) -> list[tuple[int, float]]:
    """For a Schedule."""
    rate = task.config.train.learning_rate
    return [(stage.steps, (stage.learning_rate or rate) / rate) for stage in task.config.stages_to_run]


class Curriculum:
    def __init__(self, run: Run, task: Task, schedule: Schedule) -> None:
        self.log, self.task, self.config, self.schedule = run.curriculum_log, task, task.config, schedule
        self.stages = self.config.stages or [Stage(steps=1)]
        self.skipped = self.config.curriculum.start_stage - 1
        self.progress = 0.0
        self._cleanup, self._tasks = ExitStack(), {getattr(self.config.env, "difficulty", None): task}
        if self.config.has_curriculum:
            rewind_log(self.log, run.saved_step())
        changes = [record for record, _ in read_records(self.log)]
        last = changes[-1] if changes else {}
        self.number: int = last.get("stage", 0)  # from 1, and 0 before the first step
        self.difficulty: str | None = last.get("difficulty")
        self.raised_at: int | None = last.get("step") if last.get("raised") else None

    def close(self) -> None:
        self._cleanup.close()

    @property
    def stage(self) -> Stage:
        return self.stages[self.number - 1]

    @property
    def threshold(self) -> float | None:
        """None if the difficulty cannot rise now."""
        if not self.number or self.difficulty not in self.config.levels[:-1]:
            return None
        return self.config.curriculum.threshold if self.stage.threshold is None else self.stage.threshold

    def ends_a_stage(self, done: int) -> bool:
        return done > 0 and self.schedule.stage_after(done) > self.schedule.stage_after(done - 1)

    def lesson_after(self, done: int) -> Lesson:
        self.progress = min(1.0, done / self.schedule.steps) if not self.schedule.extended_at else 1.0
        number = self.skipped + self.schedule.stage_after(done) + 1
        if number > self.number:  # never back, though a time budget moves the stages' edges
            named = [stage.difficulty for stage in self.stages[self.number : number] if stage.difficulty]
            if not self.number:
                easiest = self.config.levels[:1] if self.config.raises_difficulty else []
                named = [*easiest, *named, *filter(None, [self.config.curriculum.difficulty])]
            self.number, self.difficulty = number, named[-1] if named else self.difficulty
            self._record(done + 1, raised=False)
        return self.lesson()

    def lesson(self) -> Lesson:
        task, stage = self._task_at(self.difficulty) if self.difficulty else self.task, self.stage
        temperature = stage.temperature or self.config.sampling.temperature
        weights = self.config.train.scheduled(task.weights | stage.rewards, self.progress)
        return Lesson(task, weights, task.span(stage), temperature)

    def consider(self, step: int, reward: float) -> None:
        """`reward` is the validation reward of the present lesson."""
        if self.threshold is not None and reward >= self.threshold and self.raised_at != step:
            levels = self.config.levels
            self.difficulty, self.raised_at = levels[levels.index(str(self.difficulty)) + 1], step
            self._record(step, raised=True)

    def _record(self, step: int, raised: bool) -> None:
        if self.config.has_curriculum:
            record = {"stage": self.number, "name": self.stage.name, "difficulty": self.difficulty, "raised": raised}
            append_record(self.log, {"step": step, **record})

    def _task_at(self, level: str) -> Task:
        if level not in self._tasks:
            self._cleanup.close()  # a server may have few connections, and a level is seldom gone back to
            self._tasks = {name: task for name, task in self._tasks.items() if task is self.task}
            self._tasks[level] = self._cleanup.enter_context(closing(Task(self.config.at_difficulty(level)))).prepare()
        return self._tasks[level]
