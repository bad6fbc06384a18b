"""Stage zero: supervised training on the environment's demonstrations, through the shared-prefix forward."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from engine.backends.team import Team
from engine.envs.contract import Problem, Reply
from engine.errors import InputError
from engine.models.logprobs import completion_logprobs
from engine.models.policy import Policy
from engine.runs.run import Run
from engine.task import Task
from engine.training.memory_plan import MemoryPlan
from engine.training.problems import problems_for_step
from engine.training.schedule import Schedule
from engine.training.stage_trainer import StageTrainer

WARMUP_SHARE = 0.05
NO_DEMONSTRATIONS = "warm_start.steps: this task has no demonstrations. Set it to 0."


class WarmStartTrainer(StageTrainer):
    def __init__(
        self, run: Run, policy: Policy, task: Task | None, plan: MemoryPlan, schedule: Schedule, team: Team
    ) -> None:
        """A follower has no task."""
        self.config, settings = run.config, run.config.warm_start
        if task:
            self.env, self.pool, self.span = task.env, task.env.demonstrated(), task.span()
            if not self.pool:
                raise InputError(NO_DEMONSTRATIONS)
        self._micro_batches: deque[dict[str, Any]] = deque()
        arguments = TrainingArguments(
            **self.equip(run, policy, plan, schedule, settings.optim, team),
            learning_rate=settings.learning_rate,
            warmup_steps=WARMUP_SHARE,
            per_device_train_batch_size=1,
        )
        super().__init__(policy.trained_model, arguments)

    def training_step(self, model: Any, placeholder: Any, num_items_in_batch: Any = None) -> Tensor:
        return self.accumulate(model, placeholder)

    def _prepare_inputs(self, placeholder: Any) -> dict[str, Any]:
        if not self._micro_batches:
            self._micro_batches.extend(self.deal(self._demonstrations))
        return self._micro_batches.popleft()

    def _demonstrations(self) -> list[dict[str, Any]]:
        count, parts = self.config.warm_start.batch_size, self.plan.micro_batches * self.team.size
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
        prompts, replies = inputs["prompts"], inputs["replies"]

        def score(part: slice) -> list[Tensor]:
            return [completion_logprobs(self.policy, prompts[part], replies[part])[0].sum(dim=1)]

        # Trainer averages over micro-batches and ranks, which makes this the mean over the step's tokens.
        return -self.gradients.backprop.forward(score, len(replies))[0].sum() / inputs["tokens"]
