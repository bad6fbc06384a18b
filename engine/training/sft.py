"""The warm start's side of a step: supervised training on the environment's demonstrations."""

from collections.abc import Iterator
from contextlib import closing

from torch import Tensor

from engine.config import RunConfig
from engine.config_sections import Train
from engine.envs.contract import Problem, Reply
from engine.errors import InputError
from engine.models.policy import Policy
from engine.runs.run import Stage
from engine.task import Task
from engine.training.curriculum import problems_for_step
from engine.training.gradients import Gradients
from engine.training.losses import Batch, Row

WARMUP_SHARE = 0.05
NO_DEMONSTRATIONS = "warm_start.steps: this task has no demonstrations. Set it to 0."


class Sft:
    stage: Stage = "warm_start"

    def __init__(self, config: RunConfig, policy: Policy, micro_batches: int, task: Task | None) -> None:
        """`micro_batches` are a step's, over all processes. A follower has no task."""
        self.config, self.policy, self.micro_batches = config, policy, micro_batches
        own = config.warm_start
        self.settings = Train(optim=own.optim, learning_rate=own.learning_rate, warmup_ratio=WARMUP_SHARE)
        if task:
            self.env, self.pool, self.span = task.env, task.env.demonstrated(), task.span()
            if not self.pool:
                raise InputError(NO_DEMONSTRATIONS)

    def sample(self, step: int) -> tuple[list[Row], dict[str, float]]:
        count = self.config.warm_start.batch_size
        rows: list[Row] = []
        for problem in problems_for_step(self.env, self.pool, self.config.seed, "warm_start", step, count):
            rows.extend(self._demonstrate(problem))
        return rows, {}

    def advantages(self, step: int, samples: list[Row]) -> tuple[list[list[Row]], dict[str, float]]:
        """Demonstrations all count the same, so they are only divided up."""
        return [samples[part :: self.micro_batches] for part in range(self.micro_batches)], {}

    def add_fixed_logprobs(self, batches: list[Batch], gradients: Gradients) -> dict[str, float]:
        """The loss compares with none."""
        return {}

    def loss(self, batch: Batch, logprobs: Tensor, entropies: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Cross-entropy, as a mean over the step's tokens."""
        return -logprobs.sum() / batch.mean_tokens / batch.parts, {}

    def _demonstrate(self, problem: Problem) -> Iterator[Row]:
        """Each turn that training would take from this problem."""
        encoder, problem = self.policy.encoder, self.span.start_of(problem)
        earlier = list(problem.history)
        with closing(self.env.replay(problem)) as episode:
            while not episode.done:
                reply = self.env.demonstration(episode)
                if reply is None:
                    raise InputError(NO_DEMONSTRATIONS)
                seen = episode.observe()
                prompt = encoder.encode_prompt(seen, earlier)
                yield Row(prompt, encoder.encode_reply(reply, encoder.opening(seen, prompt)))
                earlier.append(Reply(reply).after(seen))
                if len(earlier) - len(problem.history) == self.span.horizon:
                    return
                episode.step(earlier[-1])
