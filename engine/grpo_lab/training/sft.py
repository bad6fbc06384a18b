"""The warm start's side of a step: supervised training on demonstrations."""

from contextlib import closing

from torch import Tensor

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Train
from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import Problem
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.run import TrainingPhase
from grpo_lab.training.best_samples import Scripts
from grpo_lab.training.curriculum import place_in_epochs
from grpo_lab.training.gradients import Gradients
from grpo_lab.training.losses import Batch, TrainingRow

WARMUP_SHARE = 0.05
NO_DEMONSTRATIONS = "warm_start.steps: this task has no demonstrations. Set it to 0."


class Sft:
    stage: TrainingPhase = "warm_start"

    def __init__(
        self, config: RunConfig, policy: Policy, micro_batches: int, task: Task | None, scripts: Scripts | None = None
    ) -> None:
        """`micro_batches` are a step's, over all processes. A follower has no task.

        `scripts` are imitated in place of the environment's demonstrations.
        """
        self.config, self.policy, self.micro_batches, self.scripts = config, policy, micro_batches, scripts
        own = config.warm_start
        self.settings = Train(optim=own.optim, learning_rate=own.learning_rate, warmup_ratio=WARMUP_SHARE)
        if task:
            self.env, self.span = task.env, task.span()
            self.pool = list(scripts) if scripts else task.env.demonstrated()
            if not self.pool:
                raise InputError(NO_DEMONSTRATIONS)

    def sample(self, step: int) -> tuple[list[TrainingRow], dict[str, float]]:
        count = self.config.warm_start.batch_size
        rows: list[TrainingRow] = []
        for number in range(step * count, (step + 1) * count):
            index = self.pool[place_in_epochs(len(self.pool), self.config.seed, "warm_start", number)]
            own = self.demonstrate(self.env.problem("train", index), self.scripts[index] if self.scripts else None)
            if not own:
                raise InputError(NO_DEMONSTRATIONS)
            rows += own
        return rows, {}

    def advantages(self, step: int, samples: list[TrainingRow]) -> tuple[list[list[TrainingRow]], dict[str, float]]:
        """Demonstrations all count the same, so they are only divided up."""
        return [samples[part :: self.micro_batches] for part in range(self.micro_batches)], {}

    def add_fixed_logprobs(self, batches: list[Batch], gradients: Gradients) -> dict[str, float]:
        """The loss compares with none."""
        return {}

    def loss(self, batch: Batch, logprobs: Tensor, entropies: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Cross-entropy, as a mean over the step's tokens."""
        return -logprobs.sum() / batch.mean_tokens / batch.parts, {}

    def demonstrate(self, problem: Problem, script: list[str] | None = None) -> list[TrainingRow]:
        """Each turn that training would take from this problem; none if it has no demonstration."""
        encoder, problem = self.policy.encoder, self.span.start_of(problem)
        earlier = list(problem.history)
        rows: list[TrainingRow] = []
        with closing(self.env.replay(problem)) as episode:
            while not episode.done:
                reply = script[len(rows)] if script else self.env.demonstration(episode)
                if reply is None:
                    return []
                seen = episode.observe()
                prompt = encoder.encode_prompt(seen, earlier)
                rows.append(TrainingRow(prompt, encoder.encode_reply(reply, encoder.opening(seen, prompt))))
                earlier.append(Reply(reply).after(seen))
                if len(rows) in (self.span.horizon, len(script or ())):
                    break
                episode.step(earlier[-1])
        return rows
