"""The model's forward and backward passes beneath a loss, and an update's gradient over all processes.

The loss sees log-probs that are cut from the model's graph, so it is computed once and on the whole micro-batch.
Its gradient for each log-prob is small enough to keep. If memory runs out, that is all that a second try needs, on
fewer rows at a time.
"""

from collections.abc import Iterator, Sequence

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.distributed.sharding import scatter_gradients
from grpo_lab.models.chunks import Chunks
from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.policy import Policy
from grpo_lab.training.losses import Batch

# The usual 2**16 finds its level by skipping the first steps, which here are whole batches of samples.
FIRST_LOSS_SCALE = 2.0**10
STEPS_TO_DOUBLE_THE_SCALE = 200
BUCKET_VALUES = 2**24
ALL_ROWS = slice(None)
Outputs = Sequence[Tensor]  # log-probs and entropies, each [rows, tokens]


class Gradients:
    def __init__(
        self, policy: Policy, process_group: ProcessGroup, accelerator: Accelerator, trains_entropy: bool
    ) -> None:
        self.policy, self.process_group, self.accelerator = policy, process_group, accelerator
        self.trains_entropy = trains_entropy
        self.weights = [weight for weight in policy.trained_model.parameters() if weight.requires_grad]
        # Not Accelerate's, which needs a GPU and autocast.
        self.scaler = torch.amp.GradScaler(
            policy.device.type,
            init_scale=FIRST_LOSS_SCALE,
            growth_interval=STEPS_TO_DOUBLE_THE_SCALE,
            enabled=policy.transformer.dtype == torch.float16,
        )
        self.chunks = Chunks()
        self._passes: list[tuple[Batch, Outputs]] = []  # whose gradients the weights hold, with what the loss saw
        self._graph: Outputs | None = None  # of the latest, if it went through whole
        self._skipped = 0

    def fixed_logprobs(self, policy: Policy, batch: Batch, cache: PrefixCache | None = None) -> Tensor:
        """Any policy's, with no gradient."""
        return self._without_graph(policy, batch, cache)[0]

    def forward(self, batch: Batch) -> Outputs:
        def whole() -> Outputs | None:
            cache, batch.kept_prompts = batch.kept_prompts, None
            if len(self.chunks.split(len(batch.rows))) > 1:
                return None  # each chunk's graph is made when its turn comes, in the backward pass
            return self._run_model(self.policy, batch, ALL_ROWS, cache)

        self._graph = self.chunks.retrying(len(batch.rows), whole)
        outputs = self._graph or self._without_graph(self.policy, batch, None)
        leaves = [each.detach().requires_grad_() for each in outputs]
        self._passes.append((batch, leaves))
        return leaves

    def backward(self, loss: Tensor) -> None:
        """Adds the latest micro-batch's gradient to the weights'."""
        self.accelerator.backward(loss)  # as far as the log-probs
        latest, latest_leaves = self._passes[-1]
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            graph, self._graph = self._graph, None
            if graph:
                self._through_model(graph, latest_leaves, ALL_ROWS)
                return
            passes = self._passes[-1:]
            if attempts > 1:  # some weights have had their part of the failed pass, and others not
                self._clear_own()
                passes = self._passes
            for batch, leaves in passes:
                for rows in self.chunks.split(len(batch.rows)):
                    self._through_model(self._run_model(self.policy, batch, rows, None), leaves, rows)

        self.chunks.retrying(len(latest.rows), attempt)
        if self.process_group.shards:
            scatter_gradients(self.policy)
            self._passes.clear()

    def average_and_clip(self, optimizer: torch.optim.Optimizer, max_norm: float) -> float:
        """Returns the norm. If it is not finite no weight has a gradient left, so the optimiser changes nothing."""
        self._passes.clear()
        if self.process_group.size > 1 and not self.process_group.shards:
            self._average_over_processes()
        self.scaler.unscale_(optimizer)
        self.scaler.update()
        norm = torch.nn.utils.clip_grad_norm_(self.weights, max_norm or torch.inf)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        if not norm.isfinite():
            optimizer.zero_grad()
            self._skipped += 1
        return norm.item()

    def metrics(self) -> dict[str, float]:
        """Of the step that has just ended."""
        metrics: dict[str, float] = {}
        if self.scaler.is_enabled():
            metrics["loss_scale"] = self.scaler.get_scale()
        if self._skipped:
            metrics["skipped_updates"] = self._skipped
        self._skipped = 0
        return metrics

    def _run_model(self, policy: Policy, batch: Batch, part: slice, cache: PrefixCache | None) -> Outputs:
        """For some of the rows, at the whole batch's width."""
        rows = batch.rows[part]
        prompts = [row.prompt_ids for row in rows]
        # A row that is masked out of the loss still needs a place in the output.
        completions = [row.completion_ids[: max(1, row.loss_tokens)] for row in rows]
        temperatures = [row.temperature for row in rows]
        outputs = completion_logprobs(policy, prompts, completions, temperatures, self.trains_entropy, cache)
        return [pad(values, (0, batch.mask.shape[1] - values.shape[1])) for values in outputs]

    @torch.no_grad()
    def _without_graph(self, policy: Policy, batch: Batch, cache: PrefixCache | None) -> Outputs:
        def in_chunks() -> Outputs:
            parts = [self._run_model(policy, batch, rows, cache) for rows in self.chunks.split(len(batch.rows))]
            return [torch.cat(values) for values in zip(*parts, strict=True)]

        return self.chunks.retrying(len(batch.rows), in_chunks)

    def _through_model(self, outputs: Outputs, leaves: Outputs, rows: slice) -> None:
        """Carries the loss's gradient on, from the log-probs to the weights. In fp16 it is scaled up for the way."""
        used, gradients = [], []
        for output, leaf in zip(outputs, leaves, strict=True):
            if output.requires_grad and leaf.grad is not None:
                used.append(output)
                gradients.append(self.scaler.scale(leaf.grad[rows]))
        torch.autograd.backward(used, gradients)

    def _clear_own(self) -> None:
        self.policy.model.zero_grad()
        if not self.process_group.shards:  # a sharded master's are every process's, and get only whole micro-batches
            self.policy.trained_model.zero_grad()

    def _average_over_processes(self) -> None:
        """DDP's wrapper would do this, but only through its own forward, which ours never calls."""
        for bucket in _buckets(self.weights):
            own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in bucket]
            mean = self.accelerator.reduce(torch.cat([each.flatten() for each in own]), "mean")
            for weight, part in zip(bucket, mean.split([weight.numel() for weight in bucket]), strict=True):
                weight.grad = part.view_as(weight)


def _buckets(weights: list[torch.nn.Parameter]) -> Iterator[list[torch.nn.Parameter]]:
    bucket, values = [], 0
    for weight in weights:
        bucket.append(weight)
        values += weight.numel()
        if values >= BUCKET_VALUES or weight is weights[-1]:
            yield bucket
            bucket, values = [], 0
