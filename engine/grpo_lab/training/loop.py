"""The training loop, which GRPO (grpo.py) and the warm start (sft.py) share.

A step samples one batch and learns from it, in one update or several. Its problems and seeds come from the step's
number, so a resume needs only the weights and the optimiser. With several processes, the leader alone runs `train`.
It sends the others their shares of each batch, and all of them run `_learn`.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor

from grpo_lab.config.sections import Train
from grpo_lab.core.errors import InputError, Stopped
from grpo_lab.core.files import append_record, rewind_log
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.distributed.sharding import shard_master
from grpo_lab.models.all_weights import refresh_working_copy
from grpo_lab.models.policy import Policy
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run, TrainingPhase
from grpo_lab.training.checkpoint import Checkpoints
from grpo_lab.training.early_stops import EarlyStop
from grpo_lab.training.gradients import Gradients
from grpo_lab.training.losses import Batch, TrainingRow, make_batch
from grpo_lab.training.memory_plan import MemoryPlan
from grpo_lab.training.optimizer import make_optimizer, rate_of, set_rate
from grpo_lab.training.schedule import Schedule
from grpo_lab.training.trackers import Trackers

Metrics = dict[str, float]
StopRule = Callable[[], EarlyStop | None]


class Algorithm(Protocol):
    """What differs between GRPO and the warm start. Only the leader samples and computes advantages."""

    stage: TrainingPhase
    policy: Policy
    settings: Train

    def sample(self, step: int) -> tuple[Any, Metrics]:
        """The scored replies for the step that follows `step` steps."""

    def advantages(self, step: int, samples: Any) -> tuple[list[list[TrainingRow]], Metrics]:
        """The rows of every process's micro-batches, each with its advantage."""

    def add_fixed_logprobs(self, batches: list[Batch], gradients: Gradients) -> Metrics:
        """Those that the loss compares with, taken before any update."""

    def loss(self, batch: Batch, logprobs: Tensor, entropies: Tensor) -> tuple[Tensor, Metrics]:
        """A micro-batch's part of its update's loss."""


class Validator(Protocol):
    def is_due(self, step: int, steps: int) -> bool: ...

    def validate(self, step: int) -> Metrics: ...


class Loop:
    def __init__(
        self, run: Run, algorithm: Algorithm, plan: MemoryPlan, schedule: Schedule, process_group: ProcessGroup
    ) -> None:
        """Every process makes one, which begins at the stage's latest checkpoint if there is one."""
        self.run, self.algorithm, self.plan, self.schedule = run, algorithm, plan, schedule
        self.process_group = process_group
        self.stage, self.policy, self.settings = algorithm.stage, algorithm.policy, algorithm.settings
        # The model already has its device and precision. `cpu` says how several processes exchange tensors.
        self.accelerator = Accelerator(
            cpu=process_group.size > 1 and self.policy.device.type == "cpu", mixed_precision="no"
        )
        assert self.accelerator.num_processes == process_group.size, "Accelerate was set up for another process group"
        _start_training_mode(self.policy, plan.gradient_checkpointing)

        self.checkpoints = Checkpoints(run, self.stage, self.policy, process_group)
        self.step = self.checkpoints.load_weights()  # the number of steps that are done
        if process_group.shards:
            shard_master(self.policy)
        refresh_working_copy(self.policy)
        self.gradients = Gradients(self.policy, process_group, self.accelerator, self.settings.entropy_coef > 0)
        self.optimizer = make_optimizer(self.policy.trained_model, self.settings)
        self.checkpoints.load_optimizer(self.optimizer, self.gradients.scaler)  # with the next step's rate
        if self.step in (0, schedule.extended_at):  # or with none, as no step was to follow
            set_rate(self.optimizer, schedule.rate_after(self.step, self.settings))

    def train(self, reporter: Reporter, validator: Validator | None = None, stop_rule: StopRule | None = None) -> None:
        """To the stage's end. Raises Stopped if asked to stop first."""
        rewind_log(self.run.metrics_log(self.stage), self.step)
        self.checkpoints.finish_last_save()
        reporter.report(self.stage, self.step, 0 if self.schedule.seconds_left else self.schedule.steps)
        self.reporter, self.validator, self.stop_rule = reporter, validator, stop_rule
        with closing(Trackers(self.run, self.settings.report_to)) as self.trackers:
            try:
                self._validate_and_consider_ending()  # the start, or a step whose check was cut short
                while self.step < self.schedule.steps:
                    self._take_step()
            except (Stopped, InputError):
                # These come between updates, never in the middle of one, so the steps so far can be kept.
                if self.step and self.step not in self.run.checkpoints(self.stage):
                    self.checkpoints.save(self.step)
                raise

    def follow(self) -> None:
        """What the other processes do meanwhile. While they listen, they also sample for the leader."""
        while message := self.process_group.listen():
            self._learn(*message)

    def _take_step(self) -> None:
        began, reporter = time.perf_counter(), self.reporter

        # Sample and score. In an episode the two take turns, so they are one call.
        samples, metrics = self.algorithm.sample(self.step)

        # Advantages.
        micro_batches, advantage_metrics = self.algorithm.advantages(self.step, samples)
        metrics |= advantage_metrics

        # Log-probs, loss, backward and step, with an equal share of the micro-batches for each process.
        rate, size = rate_of(self.optimizer), self.process_group.size
        mean_tokens = sum(row.loss_tokens for rows in micro_batches for row in rows) / len(micro_batches)
        own_share = self.process_group.tell([(micro_batches[rank::size], mean_tokens, rate) for rank in range(size)])
        metrics |= self._learn(*own_share)

        # A time budget may now allow more steps or fewer, which moves the next rate.
        self.schedule.replan(self.step, time.perf_counter() - began)
        set_rate(self.optimizer, self.schedule.rate_after(self.step, self.settings))
        must_stop = reporter.should_stop and self.step < self.schedule.steps

        # Log. The time goes last, where a reader looks to see that a line is new.
        metrics["step_time"] = time.perf_counter() - began
        append_record(self.run.metrics_log(self.stage), {"step": self.step, **metrics})
        self.trackers.log("train", self.step, metrics)
        if self.gradients.chunks.most_rows:
            reporter.record_notes(["Memory ran out, so updates go in smaller chunks: the same, but slower."])
        reporter.report(self.stage, self.step, self.schedule.steps)
        if must_stop:
            raise Stopped

        # Validate and save. Any step that is validated may be the best, so it is saved too.
        was_validated = self._validate_and_consider_ending()
        if was_validated or self.step >= self.schedule.steps or self.step % self.run.config.train.save_steps == 0:
            self.checkpoints.save(self.step)

    def _validate_and_consider_ending(self) -> bool:
        """Returns whether it validated."""
        was_validated = self._validate_if_due()
        stop = self.stop_rule and self.stop_rule()
        if stop and stop.last_step < self.schedule.steps:
            self.schedule.end_by(stop.last_step)
            self.reporter.record_early_end(stop.reason)
        return self._validate_if_due() or was_validated  # the last step is always due

    def _validate_if_due(self) -> bool:
        if not (self.validator and self.validator.is_due(self.step, self.schedule.steps)):
            return False
        self.trackers.log("eval", self.step, self.validator.validate(self.step))
        return True

    def _learn(self, micro_batches: list[list[TrainingRow]], mean_tokens: float, rate: float) -> Metrics:
        """One step's updates, on this process's share of its rows."""
        set_rate(self.optimizer, rate)
        parts = self.plan.micro_batches  # of an update
        batches = [make_batch(rows, parts, mean_tokens, self.policy.device) for rows in micro_batches]
        updates = [batches[first : first + parts] for first in range(0, len(batches), parts)]
        metrics = self.algorithm.add_fixed_logprobs(batches, self.gradients)
        measured: dict[str, list[float]] = defaultdict(list)

        for update in updates * self.settings.num_iterations:
            update_loss = torch.zeros((), device=self.policy.device)
            for batch in update:
                # Log-probs and entropies, each [rows, tokens].
                logprobs, entropies = self.gradients.forward(batch)

                # Loss.
                loss, loss_metrics = self.algorithm.loss(batch, logprobs, entropies)
                update_loss += loss.detach()
                for name, value in loss_metrics.items():
                    measured[name].append(value)

                # Backward.
                self.gradients.backward(loss)

            # Step. A gradient that is not finite has been dropped, and then nothing changes.
            grad_norm = self.gradients.average_and_clip(self.optimizer, self.settings.max_grad_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
            refresh_working_copy(self.policy)

        self.step += 1
        mean_loss = self.accelerator.reduce(update_loss, "mean").item()
        metrics |= {"loss": mean_loss, "grad_norm": grad_norm, "learning_rate": rate}
        metrics |= {name: fmean(values) for name, values in measured.items()}
        return metrics | self.gradients.metrics()


def _start_training_mode(policy: Policy, gradient_checkpointing: bool) -> None:
    """Dropout stays off, or the loss would not see the probabilities that were sampled from."""
    for module in policy.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    policy.trained_model.train()
    if gradient_checkpointing:
        policy.model.train()
        policy.model.gradient_checkpointing_enable()
