"""GRPO's side of a step: sample groups of replies, score them, compare each with its group, and give the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_lab.core.files import append_record
from grpo_lab.core.seeds import derive_seed
from grpo_lab.envs.contract import Problem
from grpo_lab.models.adapters import frozen_copy
from grpo_lab.models.chunks import Chunks
from grpo_lab.models.fast.prefix_cache import PrefixCache, ReferencePrefixCache, caching_prompts_for_loss
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.collector import Actor, Group, add_group_layers, collect
from grpo_lab.rollouts.model_actor import Actors
from grpo_lab.rollouts.records import group_record
from grpo_lab.runs.run import Run, TrainingPhase
from grpo_lab.training.advantages import advantages
from grpo_lab.training.curriculum import Curriculum, Lesson, problems_for_step
from grpo_lab.training.gradients import Gradients
from grpo_lab.training.losses import Batch, TrainingRow, grpo_loss
from grpo_lab.training.memory_plan import MemoryPlan
from grpo_lab.training.metrics import episode_metrics, own_curves, policy_metrics, update_metrics, without_signal
from grpo_lab.training.prompt_choice import PromptChooser

MAX_SAMPLER_WEIGHT = 3.0  # TRL's cap on a token's weight, where the sampler's probabilities differ from the trainer's


class Samples(NamedTuple):
    groups: list[Group]
    weights: dict[str, float]  # of the reward layers, at this step


class Grpo:
    stage: TrainingPhase = "grpo"

    def __init__(
        self, run: Run, actors: Actors, plan: MemoryPlan, curriculum: Curriculum | None, reference: Policy | None = None
    ) -> None:
        """The policy must still be at the run's start, which is the KL reference unless one is given.

        A follower has no curriculum.
        """
        self.run, self.config, self.settings = run, run.config, run.config.train
        self.actors, self.policy, self.plan, self.curriculum = actors, actors.policy, plan, curriculum
        self.actor_at: Callable[[float], Actor] = actors.at  # the policy at a temperature
        self.reference = Reference(self.policy, reference) if self.settings.beta else None
        self._chooser: PromptChooser | None = None
        if curriculum and self.settings.prompt_selection == "learnable":
            self._chooser = PromptChooser(run.prompts_log, self.config.seed, run.saved_step())
        self._kept_prompts: PrefixCache | None = None
        self._chunks = Chunks()  # the update's, once there has been one
        # Prompts that went through the model for sampling can serve the loss too, if one pass meets them all.
        is_one_pass = plan.prompts_per_micro_batch == self.settings.prompts_per_step
        self._keeps_prompts = is_one_pass and not (self.settings.max_resamples or plan.gradient_checkpointing)

    def sample(self, step: int, for_update: bool = True) -> tuple[Samples, dict[str, float]]:
        assert self.curriculum
        lesson = self.curriculum.lesson_after(step)
        weights = lesson.weights
        lesson.task.scorer.progress = {"global_step": step, "max_steps": self.curriculum.schedule.steps}
        env, count = lesson.task.env, self.settings.prompts_per_step
        if self._chooser:
            chosen = self._chooser.choose(self.curriculum.difficulty, env.train_size, count)
            problems = [lesson.span.start_of(env.problem("train", index)) for index in chosen]
        else:
            problems = self._problems(lesson, "grpo", step, count)
        keeps_prompts = for_update and self._keeps_prompts and not self._chunks.most_rows
        with caching_prompts_for_loss() if keeps_prompts else nullcontext() as self._kept_prompts:
            groups = self._collect(lesson, problems, "samples", step)
        if self._chooser:
            self._chooser.record(step + 1, chosen, [not is_wasted for is_wasted in without_signal(groups, weights)])

        metrics = policy_metrics(groups, weights) | own_curves(env, groups, weights)
        if lesson.span.horizon != 1:
            metrics |= episode_metrics(groups)
        if self.config.stages:
            metrics["stage"] = self.curriculum.number
        if self.config.stages or self.settings.reward_schedules:
            for name, weight in weights.items():
                metrics[f"rewards/{name}/weighted"] = weight * metrics[f"rewards/{name}/mean"]
        if self.settings.max_resamples:
            metrics["groups/resampled"] = self._replace_wasted(lesson, groups, step)
        return Samples(groups, weights), metrics

    def advantages(self, step: int, samples: Samples) -> tuple[list[list[TrainingRow]], dict[str, float]]:
        """Also logs the rollouts. A group stays whole in one micro-batch, where its rows share their prompt."""
        groups, weights = samples
        by_group = advantages(groups, weights, self.settings.scale_rewards).tolist()
        records = []
        micro_batches: list[list[TrainingRow]] = []
        for number, (group, own) in enumerate(zip(groups, by_group, strict=True)):
            records.append(group_record(group, own, weights))
            if number % self.plan.prompts_per_micro_batch == 0:
                micro_batches.append([])
            micro_batches[-1].extend(self._rows(group, own))

        metrics = update_metrics(groups, weights, self.settings.scale_rewards)
        metrics["rollouts_offset"] = append_record(self.run.rollouts_log, {"step": step + 1, "groups": records})
        return micro_batches, metrics

    def add_fixed_logprobs(self, batches: list[Batch], gradients: Gradients) -> dict[str, float]:
        self.actors.end_episodes()  # which frees their keys and values
        batches[0].kept_prompts, self._kept_prompts = self._kept_prompts, None
        self._chunks = gradients.chunks

        has_other_sampler = bool(batches[0].rows[0].sampler_logprobs)
        # The first update meets the policy that sampled, so its own forward pass gives the old log-probs.
        for batch in batches if has_other_sampler else batches[self.plan.micro_batches :]:
            batch.old_logprobs = gradients.fixed_logprobs(self.policy, batch)
        if self.reference:
            self.reference.add_logprobs(batches, gradients)
        return self._add_sampler_weights(batches) if has_other_sampler else {}

    def loss(self, batch: Batch, logprobs: Tensor, entropies: Tensor) -> tuple[Tensor, dict[str, float]]:
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
        return grpo_loss(batch, logprobs, entropies, self.config, self.actors.process_group.gather)

    def _problems(self, lesson: Lesson, stream: str, step: int, count: int) -> list[Problem]:
        env = lesson.task.env
        problems = problems_for_step(env, range(env.train_size), self.config.seed, stream, step, count)
        return [lesson.span.start_of(problem) for problem in problems]

    def _collect(self, lesson: Lesson, problems: list[Problem], *seed_parts: str | int) -> list[Group]:
        groups = collect(
            lesson.task,
            problems,
            self.actor_at(lesson.temperature),
            seed=derive_seed(self.config.seed, *seed_parts),
            samples=self.config.sampling.num_generations,
            **lesson.span._asdict(),
        )
        for group in groups:
            add_group_layers(lesson.task.env, group)
        return groups

    def _replace_wasted(self, lesson: Lesson, groups: list[Group], step: int) -> int:
        """Swap groups with no signal for fresh ones that have some. Returns how many prompts that took."""
        cap, tried = self.settings.max_resamples, 0
        wasted = [place for place, is_wasted in enumerate(without_signal(groups, lesson.weights)) if is_wasted]
        spare = self._problems(lesson, "replacements", step, cap) if wasted else []
        while wasted and tried < cap:
            fresh = self._collect(lesson, spare[tried : tried + len(wasted)], "replacements", step, tried)
            tried += len(fresh)
            for group, is_wasted in zip(fresh, without_signal(fresh, lesson.weights), strict=True):
                if not is_wasted:
                    groups[wasted.pop()] = group
        return tried

    def _rows(self, group: Group, advantages: list[float]) -> Iterator[TrainingRow]:
        """Every turn of a rollout has the rollout's advantage."""
        for rollout, advantage in zip(group.rollouts, advantages, strict=True):
            for turn in rollout.turns:
                response = turn.response
                is_in_loss = response.reply.finished or not self.settings.mask_truncated_completions
                yield TrainingRow(
                    response.prompt_ids,
                    response.completion_ids,
                    advantage,
                    response.temperature,
                    is_in_loss,
                    response.logprobs,
                )

    def _add_sampler_weights(self, batches: list[Batch]) -> dict[str, float]:
        """vLLM's probabilities differ a little from the trainer's, so each token is weighed by their ratio."""
        mean_gaps = []
        for batch in batches:
            assert batch.old_logprobs is not None
            theirs = pad_sequence([torch.tensor(row.sampler_logprobs) for row in batch.rows], batch_first=True)
            gaps = (batch.old_logprobs - theirs.to(batch.old_logprobs)).nan_to_num(0.0) * batch.mask
            batch.sampler_weights = gaps.exp().clamp(max=MAX_SAMPLER_WEIGHT)
            mean_gaps.append(gaps.abs().sum() / batch.mask.sum().clamp(min=1))
        mean_gap = self.actors.process_group.gather(torch.stack(mean_gaps)).mean()
        return {"sampling/sampling_logp_difference/mean": mean_gap.item()}


class Reference:
    """The run's start, which KL is measured from."""

    def __init__(self, policy: Policy, frozen: Policy | None) -> None:
        if frozen is None and policy.fast:
            frozen = frozen_copy(policy)
        self.policy, self._prefix_cache = frozen or policy, ReferencePrefixCache()
        # Unsloth's model cannot be copied. So off the fast path, the policy gets its first adapter weights back.
        trained = [] if frozen else [weight for weight in policy.model.parameters() if weight.requires_grad]
        self._first_weights = {weight: weight.detach().clone() for weight in trained}

    @torch.no_grad()
    def add_logprobs(self, batches: list[Batch], gradients: Gradients) -> None:
        cache = None
        if self.policy.fast:
            cache = self._prefix_cache.of(self.policy, [row.prompt_ids for batch in batches for row in batch.rows])
        with self._at_the_start():
            for batch in batches:
                batch.reference_logprobs = gradients.fixed_logprobs(self.policy, batch, cache)

    @contextmanager
    def _at_the_start(self) -> Iterator[None]:
        present = {weight: weight.data for weight in self._first_weights}
        for weight, first in self._first_weights.items():
            weight.data = first
        try:
            yield
        finally:
            for weight, data in present.items():
                weight.data = data
