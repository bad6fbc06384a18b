"""An update's gradient: accumulated over micro-batches, averaged over ranks, unscaled, and clipped or dropped."""

from collections.abc import Iterator

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.backends.sharding import scatter_gradients
from engine.backends.team import Team
from engine.models.policy import Policy
from engine.training.backprop import Backprop

# The usual 2**16 finds its level by skipping the first steps, which here are whole batches of samples.
FIRST_LOSS_SCALE = 2.0**10
STEPS_TO_DOUBLE_THE_SCALE = 200
BUCKET_VALUES = 2**24


class Gradients:
    def __init__(self, policy: Policy, team: Team) -> None:
        self.policy, self.team = policy, team
        self.scaler = torch.amp.GradScaler(
            policy.device.type,
            init_scale=FIRST_LOSS_SCALE,
            growth_interval=STEPS_TO_DOUBLE_THE_SCALE,
            enabled=policy.transformer.dtype == torch.float16,
        )
        self.backprop = Backprop(self._clear_own, self.scaler.scale)
        self._skipped = 0

    def accumulate(self) -> None:
        """A micro-batch's, after its loss's backward pass."""
        self.backprop.backward()
        if self.team.shards:
            scatter_gradients(self.policy)
            self.backprop.forget()

    def finish(self, accelerator: Accelerator, optimizer: torch.optim.Optimizer, most_norm: float) -> Tensor:
        """Returns the norm. If it is not finite no weight has a gradient left, so the optimiser changes nothing."""
        weights = [weight for weight in self.policy.trained_model.parameters() if weight.requires_grad]
        self.backprop.forget()
        if self.team.size > 1 and not self.team.shards:
            _average(weights, accelerator)
        self.scaler.unscale_(optimizer)
        self.scaler.update()
        norm = torch.nn.utils.clip_grad_norm_(weights, most_norm or torch.inf)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if not norm.isfinite():
            optimizer.zero_grad()
            self._skipped += 1
        return norm

    def metrics(self) -> dict[str, float]:
        """Of the step that has just ended."""
        skipped, self._skipped = self._skipped, 0
        scale = {"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {}
        return scale | ({"skipped_updates": skipped} if skipped else {})

    def _clear_own(self) -> None:
        self.policy.model.zero_grad()
        if not self.team.shards:  # a sharded master's are every rank's, and get only whole micro-batches
            self.policy.trained_model.zero_grad()


def _average(weights: list[torch.nn.Parameter], accelerator: Accelerator) -> None:
    for bucket in _buckets(weights):
        own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in bucket]
        mean = accelerator.reduce(torch.cat([each.flatten() for each in own]), "mean")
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
