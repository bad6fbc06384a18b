"""Stage zero: supervised training on the environment's demonstrations, through the shared-prefix forward."""

from collections import deque
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from engine.envs.contract import Environment
from engine.errors import InputError
from engine.models.logprobs import completion_logprobs
from engine.models.policy import Policy
from engine.runs.run import Run
from engine.training.memory_plan import plan_memory
from engine.training.problems import problems_for_step
from engine.training.stage import StageTrainer, stage_arguments

WARMUP_SHARE = 0.05


class WarmStartTrainer(StageTrainer):
    def __init__(self, run: Run, env: Environment, policy: Policy) -> None:
        self.config, self.env, self.policy = run.config, env, policy
        settings = run.config.warm_start
        self.plan = plan_memory(policy, env, run.config, settings.batch_size, samples=1)
        self._micro_batches: deque[dict[str, Any]] = deque()
        arguments = TrainingArguments(
            **stage_arguments(run, policy, self.plan),
            max_steps=settings.steps,
            learning_rate=settings.learning_rate,
            warmup_steps=WARMUP_SHARE,
            per_device_train_batch_size=1,
        )
        placeholders: list[dict[str, Any]] = [{}] * self.plan.micro_batches
        super().__init__(policy.model, arguments, data_collator=lambda _: {}, train_dataset=placeholders)

    def _prepare_inputs(self, placeholder: Any) -> dict[str, Any]:
        if not self._micro_batches:
            self._micro_batches.extend(self._demonstrations())
        return self._micro_batches.popleft()

    def _demonstrations(self) -> list[dict[str, Any]]:
        count, size = self.config.warm_start.batch_size, self.plan.prompts_per_micro_batch
        prompts, replies = [], []
        for problem in problems_for_step(self.env, self.config.seed, "warm_start", self.state.global_step, count):
            episode = self.env.replay(problem)
            reply = self.env.demonstration(episode)
            if reply is None:
                raise InputError("warm_start.steps: this environment has no demonstrations. Set it to 0.")
            prompts.append(self.policy.encoder.encode_prompt(episode.observe()))
            replies.append(self.policy.encoder.encode_reply(reply))
        share = sum(map(len, replies)) / self.plan.micro_batches
        return [
            {
                "prompts": prompts[start : start + size],
                "replies": replies[start : start + size],
                "tokens": share,
            }
            for start in range(0, count, size)
        ]

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> Tensor:
        # Trainer averages over micro-batches, which makes this the mean over the step's tokens.
        logprobs, _entropies = completion_logprobs(self.policy, inputs["prompts"], inputs["replies"])
        return -logprobs.sum() / inputs["tokens"]
