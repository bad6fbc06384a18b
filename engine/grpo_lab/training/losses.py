"""GRPO's losses, with TRL's names and meanings. Each is a loss for every token, and a way to average those.

To add one, write its functions, give it a line in LOSSES, and add its name to `train.loss_type`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Train
from grpo_lab.models.fast.prefix_cache import PrefixCache

SAPO_TEMPERATURE_POSITIVE = 1.0
SAPO_TEMPERATURE_NEGATIVE = 1.05
Gather = Callable[[Tensor], Tensor]  # from this process's values, in one dimension, to every process's
Clipped = dict[str, Tensor]  # where a ratio was clipped, by the name of its metric


class TrainingRow(NamedTuple):
    """One turn of one rollout."""

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    advantage: float = 1.0
    temperature: float = 1.0  # that it was sampled at
    is_in_loss: bool = True
    sampler_logprobs: Sequence[float] = ()  # if they may differ from the trainer's

    @property
    def loss_tokens(self) -> int:
        return len(self.completion_ids) if self.is_in_loss else 0


@dataclass
class Batch:
    """A micro-batch. Its tensors are [rows, tokens], over the completions alone."""

    rows: Sequence[TrainingRow]
    mask: Tensor
    advantages: Tensor  # [rows, 1]
    parts: int  # the micro-batches of an update, on one process
    mean_tokens: float  # in the loss, over all the step's micro-batches
    old_logprobs: Tensor | None = None  # the policy's, when it sampled
    reference_logprobs: Tensor | None = None
    sampler_weights: Tensor | None = None  # the trainer's probability over the sampler's
    kept_prompts: PrefixCache | None = None  # from sampling, good for one forward pass


def make_batch(rows: Sequence[TrainingRow], parts: int, mean_tokens: float, device: torch.device) -> Batch:
    # Masks come from lengths, never from ids: the pad token may be the end token.
    masks = [torch.full([len(row.completion_ids)], int(row.is_in_loss)) for row in rows]
    mask = pad_sequence(masks, batch_first=True).to(device)
    advantages = torch.tensor([[row.advantage] for row in rows], device=device)
    return Batch(rows, mask, advantages, parts, mean_tokens)


# A token's loss. `ratio` is its probability now over that when it was sampled.


def clipped_ratio(ratio: Tensor, logprobs: Tensor, advantages: Tensor, train: Train) -> tuple[Tensor, Clipped]:
    """PPO's: no gradient once the ratio has moved far enough the way that the advantage pushes it."""
    lowest, highest = 1 - train.epsilon, 1 + train.upper_clip
    clamped = ratio.clamp(lowest, highest)
    loss = -torch.min(ratio * advantages, clamped * advantages)
    is_low = (ratio < lowest) & (advantages < 0)
    is_high = (ratio > highest) & (advantages > 0)
    return loss, {
        "clip_ratio/low_mean": is_low,
        "clip_ratio/low_min": is_low,
        "clip_ratio/high_mean": is_high,
        "clip_ratio/high_max": is_high,
        "clip_ratio/region_mean": is_low | is_high,
    }


def capped_weight(ratio: Tensor, logprobs: Tensor, advantages: Tensor, train: Train) -> tuple[Tensor, Clipped]:
    """CISPO's: the ratio is only a weight, so every token keeps a gradient."""
    weight = ratio.detach().clamp(max=train.upper_clip)
    is_capped = (ratio > train.upper_clip) & (advantages > 0)
    return -weight * advantages * logprobs, {"cispo_clip_ratio": is_capped}


def soft_gate(ratio: Tensor, logprobs: Tensor, advantages: Tensor, train: Train) -> tuple[Tensor, Clipped]:
    """SAPO's: the gradient fades as the ratio leaves 1."""
    temperature = torch.where(advantages > 0, SAPO_TEMPERATURE_POSITIVE, SAPO_TEMPERATURE_NEGATIVE)
    gate = torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature
    return -gate * advantages, {}


# From the tokens' losses, which are 0 outside the mask, to the micro-batch's part of its update's loss.


def over_step_tokens(losses: Tensor, batch: Batch, config: RunConfig) -> Tensor:
    """Every token of the step weighs the same."""
    return losses.sum() / max(1.0, batch.mean_tokens * batch.parts)


def over_batch_tokens(losses: Tensor, batch: Batch, config: RunConfig) -> Tensor:
    """Every token of the micro-batch weighs the same."""
    return losses.sum() / batch.mask.sum().clamp(min=1) / batch.parts


def over_completions(losses: Tensor, batch: Batch, config: RunConfig) -> Tensor:
    """Every completion weighs the same, however long."""
    return (losses.sum(dim=1) / batch.mask.sum(dim=1).clamp(min=1)).mean() / batch.parts


def over_length_limit(losses: Tensor, batch: Batch, config: RunConfig) -> Tensor:
    """A constant divisor, so that no weight depends on any completion's length."""
    return losses.sum() / (len(batch.rows) * config.sampling.max_completion_length) / batch.parts


LOSSES = {
    "dapo": (clipped_ratio, over_step_tokens),
    "grpo": (clipped_ratio, over_completions),
    "dr_grpo": (clipped_ratio, over_length_limit),
    "bnpo": (clipped_ratio, over_batch_tokens),
    "cispo": (capped_weight, over_step_tokens),
    "sapo": (soft_gate, over_completions),
}


def grpo_loss(
    batch: Batch, logprobs: Tensor, entropies: Tensor, config: RunConfig, gather: Gather
) -> tuple[Tensor, dict[str, float]]:
    """With its metrics, which are over this micro-batch and those that the other processes have at the same time."""
    train, mask = config.train, batch.mask
    token_loss, average = LOSSES[train.loss_type]
    measures = {"entropy": entropies}

    assert batch.old_logprobs is not None
    log_ratio = logprobs - batch.old_logprobs
    ratio = token_ratio = log_ratio.exp()
    if train.importance_sampling_level == "sequence":  # GSPO: one ratio a row, the geometric mean of its tokens'
        mean_log_ratio = (log_ratio * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)
        ratio = mean_log_ratio.exp()[:, None]

    if batch.reference_logprobs is not None:
        gap = batch.reference_logprobs - logprobs
        kl = gap.exp() - gap - 1  # the k3 estimator
        # KL is a token's own, and so is the ratio that makes its gradient unbiased.
        measures["kl"] = kl * token_ratio if train.use_bias_correction_kl else kl

    losses, clipped = token_loss(ratio, logprobs, batch.advantages, train)
    trained = _most_uncertain(entropies, mask, train.top_entropy_quantile, gather)
    losses = losses * trained
    if batch.sampler_weights is not None:
        losses = losses * batch.sampler_weights
    if "kl" in measures:
        losses = losses + train.beta * measures["kl"]
    loss = average(losses * mask, batch, config)

    metrics = {name: _summary(name, values, mask, gather) for name, values in (measures | clipped).items()}
    if train.entropy_coef:
        metrics["policy_loss"] = gather(loss.detach()[None]).mean().item() * batch.parts
        metrics["entropy_coef"] = train.entropy_coef
        mean_entropy = (entropies * trained).sum() / trained.sum().clamp(min=1)
        loss = loss - train.entropy_coef * (mean_entropy / batch.parts)
    return loss, metrics


def _most_uncertain(entropies: Tensor, mask: Tensor, share: float, gather: Gather) -> Tensor:
    """The mask, less all but this share of its tokens: those with the highest entropy."""
    if share == 1:
        return mask
    everyones = gather(entropies.detach()[mask.bool()])
    if not len(everyones):
        return mask
    return mask * (entropies >= everyones.quantile(1 - share))


def _summary(name: str, values: Tensor, mask: Tensor, gather: Gather) -> float:
    """The mean over tokens or, if the name says so, the lowest or highest of the rows' means."""
    values = values.detach().float()
    if values.shape != mask.shape:  # one value a row
        mask = mask.amax(dim=1, keepdim=True)
    if name.endswith(("_min", "_max")):
        counts = mask.sum(dim=1)
        everyones = gather(((values * mask).sum(dim=1) / counts)[counts > 0])
    else:
        everyones = gather(values[mask.bool()])
    if not len(everyones):
        return 0.0
    if name.endswith("_min"):
        return everyones.min().item()
    if name.endswith("_max"):
        return everyones.max().item()
    return everyones.mean().item()
