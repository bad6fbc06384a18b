"""TRL's GRPOTrainer, fed our groups and our log-probs. Every override of TRL is in this file.

The losses, optimiser, schedule and checkpoints stay TRL's. A step is one sampled batch and one update.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from engine.models.logprobs import completion_logprobs
from engine.models.policy import Policy
from engine.runs.run import Run
from engine.training.batches import BatchSource, Row
from engine.training.memory_plan import MemoryPlan
from engine.training.schedule import Schedule
from engine.training.stage import StageTrainer, stage_arguments
from engine.training.trackers import tracker_arguments

TRLS_SETTINGS = {
    *("learning_rate", "lr_scheduler_type", "weight_decay", "max_grad_norm", "beta", "use_bias_correction_kl"),
    *("entropy_coef", "loss_type", "scale_rewards", "mask_truncated_completions", "top_entropy_quantile"),
}


class GrpoTrainer(StageTrainer, GRPOTrainer):
    def __init__(self, run: Run, policy: Policy, source: BatchSource, plan: MemoryPlan, schedule: Schedule) -> None:
        self.policy, self.source, self.plan, self.schedule = policy, source, plan, schedule
        self._micro_batches: deque[dict[str, Tensor]] = deque()
        train, sampling = run.config.train, run.config.sampling
        self.optim = train.optim
        arguments = GRPOConfig(
            **stage_arguments(run, policy, plan, self.optim) | tracker_arguments(run),
            **train.model_dump(include=TRLS_SETTINGS),
            **sampling.model_dump(),
            max_steps=schedule.steps,
            warmup_steps=train.warmup_ratio,
            per_device_train_batch_size=plan.prompts_per_micro_batch * sampling.num_generations,
            disable_dropout=True,
            router_aux_loss_coef=0.0,
        )
        # With β > 0, TRL copies the adapter as it is now, the run's start, to be the KL reference.
        super().__init__(
            model=policy.model,
            args=arguments,
            processing_class=policy.encoder.tokenizer,
            train_dataset=Dataset.from_dict({"prompt": [""] * train.prompts_per_step}),
            reward_funcs=source.sample,  # TRL insists on one; only the methods replaced below would call it
        )

    def _prepare_inputs(self, placeholder: Any) -> dict[str, Tensor]:
        # TRL would shuffle rows across micro-batches; whole groups share their prompts.
        if not self._micro_batches:
            self._micro_batches.extend(self._generate_and_score_completions(placeholder))
        return self._micro_batches.popleft()

    def _generate_and_score_completions(self, placeholder: Any) -> list[dict[str, Tensor]]:
        groups, metrics = self.source.sample(self.state.global_step, self.schedule.steps)
        self.temperature = self.source.curriculum.lesson().temperature  # the loss must see the policy that sampled
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        size = self.plan.prompts_per_micro_batch
        batches = [
            self._as_tensors([row for group in groups[start : start + size] for row in group])
            for start in range(0, len(groups), size)
        ]
        loss_tokens = torch.stack([batch["completion_mask"].sum() for batch in batches]).sum()
        if self.beta:
            with torch.no_grad(), use_adapter(self.policy.model, "ref"):
                for batch in batches:
                    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
                    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
                    width = batch["completion_ids"].shape[1]
                    batch["ref_per_token_logps"] = self._get_per_token_logps_and_entropies(None, ids, mask, width)[0]
        return [batch | {"num_items_in_batch": loss_tokens} for batch in batches]

    def _as_tensors(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        def padded(sequences: list[Sequence[int]], side: str) -> Tensor:
            tensors = [torch.tensor(sequence) for sequence in sequences]
            return pad_sequence(tensors, batch_first=True, padding_side=side).to(self.policy.device)

        # Masks come from lengths, never from ids: the pad token may be the end token.
        in_loss = [int(row.finished or not self.mask_truncated_completions) for row in rows]
        return {
            "prompt_ids": padded([row.prompt_ids for row in rows], "left"),
            "prompt_mask": padded([[1] * len(row.prompt_ids) for row in rows], "left"),
            "completion_ids": padded([row.completion_ids for row in rows], "right"),
            "completion_mask": padded(
                [[flag] * len(row.completion_ids) for flag, row in zip(in_loss, rows, strict=True)], "right"
            ),
            "advantages": torch.tensor([row.advantage for row in rows], device=self.policy.device),
        }

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **_: Any
    ) -> tuple[Tensor, Tensor, None]:
        ids, real = input_ids.cpu(), attention_mask.bool().cpu()
        start = ids.shape[1] - logits_to_keep
        real[:, start] = True  # a row that is masked out of the loss still needs a place in the output
        prompts, completions = (
            [row[kept].tolist() for row, kept in zip(ids[:, part], real[:, part], strict=True)]
            for part in (slice(start), slice(start, None))
        )
        logprobs, entropies = (
            torch.nn.functional.pad(values, (0, logits_to_keep - values.shape[1]))
            for values in completion_logprobs(
                self.policy, prompts, completions, self.temperature, self.entropy_coef > 0
            )
        )
        return logprobs, entropies, None

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL writes one with every checkpoint; ours is written when the run is published."""
