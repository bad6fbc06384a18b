"""TRL's GRPOTrainer, fed our groups and our log-probs. Every override of TRL is in this file.

The losses, optimiser, schedule and checkpoints stay TRL's. A step is one sampled batch, in one update or several.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from engine.backends.team import Team
from engine.models.adapters import frozen_copy
from engine.models.all_weights import refresh_working_copy
from engine.models.logprobs import completion_logprobs
from engine.models.policy import Policy
from engine.models.prefill import KeptOpening, keeping_prompts_for_the_loss
from engine.models.prefix_cache import PrefixCache
from engine.runs.run import Run
from engine.training.backprop import Score
from engine.training.batches import BatchSource, Row
from engine.training.memory_plan import MemoryPlan
from engine.training.schedule import Schedule
from engine.training.stage_trainer import StageTrainer
from engine.training.trackers import tracker_arguments

TRLS_SETTINGS = {
    *("learning_rate", "lr_scheduler_type", "weight_decay", "max_grad_norm", "use_bias_correction_kl"),
    *("entropy_coef", "loss_type", "scale_rewards", "mask_truncated_completions", "top_entropy_quantile"),
    "epsilon",
}
MOST_IMPORTANCE = 3.0  # TRL's cap on a token's weight, where the sampler's odds differ from the trainer's


class GrpoTrainer(StageTrainer, GRPOTrainer):
    before_update: Callable[[], None] | None = None

    def __init__(
        self,
        run: Run,
        policy: Policy,
        source: BatchSource | None,
        plan: MemoryPlan,
        schedule: Schedule,
        reference: Policy | None = None,
        team: Team | None = None,
    ) -> None:
        """A follower has no source. `reference` is for all weights, where TRL would load the model again by name."""
        train, sampling = run.config.train, run.config.sampling
        if train.beta and policy.fast and not reference:
            reference = frozen_copy(policy)  # TRL's own is switched to and from at every step, layer by layer
        self.source, self.reference, self._opening = source, reference, KeptOpening()
        self._kept_prompts: list[PrefixCache] = []  # from sampling, for the first try at the loss
        self._micro_batches: deque[dict[str, Any]] = deque()
        self._rows: Sequence[Row] = ()  # of the micro-batch whose loss is being computed
        arguments = GRPOConfig(
            **self.equip(run, policy, plan, schedule, train.optim, team or Team()) | tracker_arguments(run),
            **train.model_dump(include=TRLS_SETTINGS),
            **sampling.model_dump(exclude={"by_task"}),
            beta=0.0 if reference else train.beta,
            epsilon_high=train.upper_clip,
            warmup_steps=train.warmup_ratio,
            per_device_train_batch_size=plan.prompts_per_micro_batch * sampling.num_generations,
            disable_dropout=True,
            router_aux_loss_coef=0.0,
        )
        exact = {weight: weight.data for weight in policy.trained_model.parameters() if weight.requires_grad}
        # Given no reference, TRL too copies the adapter as it is now, the run's start.
        super().__init__(
            model=policy.trained_model,
            args=arguments,
            processing_class=policy.encoder.tokenizer,
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            reward_funcs=BatchSource.sample,  # TRL insists on one; only the methods replaced below would call it
        )
        self.beta = train.beta
        for weight, data in exact.items():  # over 4 bits TRL casts adapters to bf16, where small updates round away
            weight.data = data
        if self.team.size > 1:  # TRL gathers a value for each row, and with episodes the ranks have unequal numbers
            gather, pad = self.accelerator.gather, self.accelerator.pad_across_processes
            self.accelerator.gather = lambda values: gather(pad(values, pad_index=torch.nan))

    def training_step(self, model: Any, placeholder: Any, num_items_in_batch: Any = None) -> Tensor:
        """Trainer makes a step's last update, so that its steps and checkpoints are ours. Any others are made here."""
        if not self._micro_batches:
            self._micro_batches.extend(self._generate_and_score_completions(placeholder))
            while len(self._micro_batches) > self.plan.micro_batches:
                for _ in range(self.plan.micro_batches):
                    self.accumulate(model, placeholder)
                self._update(model)
        return self.accumulate(model, placeholder)

    def _update(self, model: Any) -> None:
        self._get_grad_norm(model)
        self.optimizer.optimizer.step()  # Accelerate's wrapper steps only at Trainer's word
        refresh_working_copy(self.policy)
        model.zero_grad()

    def _prepare_inputs(self, placeholder: Any) -> dict[str, Any]:
        # TRL would shuffle rows across micro-batches; whole groups share their prompts.
        batch = self._micro_batches.popleft()
        self._rows = batch.pop("rows")
        return batch

    def _generate_and_score_completions(self, placeholder: Any) -> list[dict[str, Any]]:
        batches: list[dict[str, Any]] = [
            self._as_tensors(rows) | {"num_items_in_batch": torch.tensor(tokens, device=self.policy.device)}
            for rows, tokens in self.deal(self._sample)
        ]
        if self.before_update:
            self.before_update()
        self.use_vllm = bool(batches[0]["rows"][0].logprobs)  # with which TRL's loss applies the importance ratio
        for number, batch in enumerate(batches):
            if number >= self.plan.micro_batches or self.use_vllm:  # the former meet a policy that has moved since
                batch["old_per_token_logps"] = self._logprobs(self.policy, batch["rows"])[0]
            if self.use_vllm:
                batch["importance_sampling_ratio"] = self._importance(batch)
        if self.beta:
            self._add_reference(batches)
        return batches

    @torch.no_grad()
    def _add_reference(self, batches: list[dict[str, Any]]) -> None:
        reference, cache = self.reference or self.policy, None
        if self.reference and reference.fast:
            cache = self._opening.of(reference, [row.prompt_ids for batch in batches for row in batch["rows"]])
        with nullcontext() if self.reference else use_adapter(self.policy.model, "ref"):
            for batch in batches:
                batch["ref_per_token_logps"] = self._logprobs(reference, batch["rows"], cache)[0]

    def _sample(self) -> list[tuple[list[Row], float]]:
        """Every rank's micro-batches, each with the number of loss tokens in an update."""
        assert self.source
        with keeping_prompts_for_the_loss() if self._one_pass_meets_every_prompt() else nullcontext() as kept:
            groups, metrics = self.source.sample(self.state.global_step, self.schedule.steps)
        self._kept_prompts = [kept] if kept else []
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        size = self.plan.prompts_per_micro_batch
        batches = [
            [row for group in groups[start : start + size] for row in group] for start in range(0, len(groups), size)
        ]
        tokens = sum(len(row.completion_ids) for rows in batches for row in rows if self._is_in_loss(row))
        return [(rows, tokens * self.plan.micro_batches * self.team.size / len(batches)) for rows in batches]

    def _one_pass_meets_every_prompt(self) -> bool:
        assert self.source
        train, is_in_chunks = self.source.config.train, self.gradients.backprop.chunks.most_rows
        saves_memory = self.plan.gradient_checkpointing or is_in_chunks
        return self.plan.prompts_per_micro_batch == train.prompts_per_step and not (train.max_resamples or saves_memory)

    def _importance(self, batch: dict[str, Any]) -> Tensor:
        ours, mask = batch["old_per_token_logps"], batch["completion_mask"]
        theirs = pad_sequence([torch.tensor(row.logprobs) for row in batch["rows"]], batch_first=True).to(ours)
        gaps = (ours - theirs).nan_to_num(0.0) * mask
        mean_gap = self.accelerator.reduce(gaps.abs().sum() / mask.sum().clamp(min=1), "mean")
        self._metrics["train"]["sampling/sampling_logp_difference/mean"].append(mean_gap.item())
        return gaps.exp().clamp(max=MOST_IMPORTANCE)

    def _as_tensors(self, rows: Sequence[Row]) -> dict[str, Any]:
        # Masks come from lengths, never from ids: the pad token may be the end token.
        masks = [torch.full([len(row.completion_ids)], int(self._is_in_loss(row))) for row in rows]
        mask = pad_sequence(masks, batch_first=True).to(self.policy.device)
        # TRL's loss only hands the ids back to us, and we have them in the rows.
        unread = {"prompt_ids": mask[:, :0], "prompt_mask": mask[:, :0], "completion_ids": torch.zeros_like(mask)}
        advantages = torch.tensor([row.advantage for row in rows], device=self.policy.device)
        return unread | {"rows": rows, "completion_mask": mask, "advantages": advantages}

    def _is_in_loss(self, row: Row) -> bool:
        return row.finished or not self.mask_truncated_completions

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[Tensor | None, ...]:
        kept = self._kept_prompts
        score = self._score(self.policy, self._rows, lambda: kept.pop() if kept else None)
        return *self.gradients.backprop.forward(score, len(self._rows)), None

    def _logprobs(self, policy: Policy, rows: Sequence[Row], cache: PrefixCache | None = None) -> Sequence[Tensor]:
        return self.gradients.backprop.values(self._score(policy, rows, lambda: cache), len(rows))

    def _score(self, policy: Policy, rows: Sequence[Row], cache: Callable[[], PrefixCache | None]) -> Score:
        """Each row's log-probs and entropies, at the temperature that it was sampled at."""
        # A row that is masked out of the loss still needs a place in the output.
        completions = [row.completion_ids[: None if self._is_in_loss(row) else 1] for row in rows]
        prompts, temperatures = [row.prompt_ids for row in rows], [row.temperature for row in rows]
        width, entropy_grad = max(len(row.completion_ids) for row in rows), self.entropy_coef > 0
        return lambda part: [
            torch.nn.functional.pad(values, (0, width - values.shape[1]))
            for values in completion_logprobs(
                policy, prompts[part], completions[part], temperatures[part], entropy_grad, cache()
            )
        ]

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL writes one with every checkpoint; ours is written when the run is published."""
