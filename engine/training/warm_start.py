"""Stage zero: supervised training on the environment's demonstrations, through the shared-prefix forward."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from engine.envs.contract import Problem, Reply
from engine.errors import InputError
from engine.models.logprobs import completion_logprobs
from engine.models.policy import Policy
from engine.runs.run import Run
from engine.task import Task
from engine.training.memory_plan import plan_memory
from engine.training.problems import problems_for_step
from engine.training.schedule import Schedule
from engine.training.stage import StageTrainer, stage_arguments

WARMUP_SHARE = 0.05
NO_DEMONSTRATIONS = "warm_start.steps: this task has no demonstrations. Set it to 0."


class WarmStartTrainer(StageTrainer):
    def __init__(self, run: Run, task: Task, policy: Policy, schedule: Schedule) -> None:
        self.config, self.env, self.policy, self.schedule = run.config, task.env, policy, schedule
        self.pool, self.span = task.env.demonstrated(), task.span()
        if not self.pool:
            raise InputError(NO_DEMONSTRATIONS)
        settings = run.config.warm_start
        self.optim = settings.optim
        self.plan = plan_memory(policy, task, settings.batch_size, samples=1)
        self._micro_batches: deque[dict[str, Any]] = deque()
        arguments = TrainingArguments(
            **stage_arguments(run, policy, self.plan, self.optim),
            max_steps=schedule.steps,
            learning_rate=settings.learning_rate,
            warmup_steps=WARMUP_SHARE,
            per_device_train_batch_size=1,
        )
        placeholders: list[dict[str, Any]] = [{}] * self.plan.micro_batches
        super().__init__(policy.trained_model, arguments, data_collator=lambda _: {}, train_dataset=placeholders)

    def _prepare_inputs(self, placeholder: Any) -> dict[str, Any]:
        if not self._micro_batches:
            self._micro_batches.extend(self._demonstrations())
        return self._micro_batches.popleft()

    def _demonstrations(self) -> list[dict[str, Any]]:
        count, parts = self.config.warm_start.batch_size, self.plan.micro_batches
        problems = problems_for_step(self.env, self.pool, self.config.seed, "warm_start", self.state.global_step, count)
        turns = [turn for problem in problems for turn in self._demonstrate(problem)]
        prompts, replies = zip(*turns, strict=True)
        share = sum(map(len, replies)) / parts
        return [
            {"prompts": prompts[part::parts], "replies": replies[part::parts], "tokens": share} for part in range(parts)
        ]

    def _demonstrate(self, problem: Problem) -> Iterator[tuple[list[int], list[int]]]:
        """The prompt and the reply of each turn that training would take from this problem."""
        encoder, problem = self.policy.encoder, self.span.start_of(problem)
        earlier = list(problem.history)
        with closing(self.env.replay(problem)) as episode:
            while not episode.done:
                reply = self.env.demonstration(episode)
                if reply is None:
                    raise InputError(NO_DEMONSTRATIONS)
                seen = episode.observe()
                prompt = encoder.encode_prompt(seen, earlier)
                yield prompt, encoder.encode_reply(reply, prompt)
                earlier.append(Reply(reply).after(seen))
                if len(earlier) - len(problem.history) == self.span.horizon:
                    return
                episode.step(earlier[-1])

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> Tensor:
        # Trainer averages over micro-batches, which makes this the mean over the step's tokens.
        logprobs, _entropies = completion_logprobs(self.policy, inputs["prompts"], inputs["replies"])
        return -logprobs.sum() / inputs["tokens"]
