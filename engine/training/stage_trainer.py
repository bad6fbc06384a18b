"""What every stage's trainer shares: its arguments, optimiser, update and checkpoint, in one process or several."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME

from engine.backends.sharding import gathered, load_own_slices, shard_master
from engine.backends.team import Team
from engine.config_sections import Optimiser
from engine.errors import InputError, Stopped
from engine.models.all_weights import refresh_working_copy, save_weights
from engine.models.policy import Policy
from engine.runs.run import Run
from engine.training.gradients import Gradients
from engine.training.memory_plan import MemoryPlan
from engine.training.schedule import Schedule
from engine.training.validation import Validator

MUON_MOMENTUM = 0.9
RATE_CURVE_POINTS = 10**6
T = TypeVar("T")


def scratch_folder(run: Run) -> Path:
    return run.folder / ".saving"


class StageTrainer(Trainer):
    optimizer: Any
    validator: Validator | None = None
    step_began = 0.0

    def equip(
        self, run: Run, policy: Policy, plan: MemoryPlan, schedule: Schedule, optim: Optimiser, team: Team
    ) -> dict[str, Any]:
        """Before Trainer's own constructor, for which it returns the shared arguments."""
        self.policy, self.plan, self.schedule, self.optim, self.team = policy, plan, schedule, optim, team
        self.gradients = Gradients(policy, team)
        team.services |= {
            "weights": lambda _: self._keep_gathered(self.model.state_dict(keep_vars=True)),
            "optimiser": lambda _: self._keep_gathered(self.optimizer.state_dict()),
        }
        return {
            **({} if optim == "muon" else {"optim": optim}),
            "output_dir": str(scratch_folder(run)),
            "seed": run.config.seed,
            "use_cpu": policy.device.type == "cpu",
            "bf16": False,  # the frozen weights already have their precision, and autocast only adds casts
            "max_steps": schedule.most_steps + (not team.leads),  # a follower goes on until it is dismissed
            "gradient_accumulation_steps": plan.micro_batches,
            "gradient_checkpointing": plan.gradient_checkpointing,
            "save_strategy": "steps" if team.leads else "no",
            "save_steps": run.config.train.save_steps,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "report_to": "none",
            "disable_tqdm": True,
            "remove_unused_columns": False,
            "ignore_data_skip": True,  # the dataset is a placeholder: problems come from the step's number
        }

    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        self.args._n_gpu = min(1, self.args.n_gpu)  # or Trainer would spread one process over every GPU
        self.remove_callback(PrinterCallback)
        self.callback_handler.callbacks.insert(0, _WorkingCopy(self.policy))
        if self.team.size > 1:  # DDP's wrapper acts through its own forward, which ours never calls
            self.accelerator.prepare_model = lambda model, **_: model
        return super().train(resume_from_checkpoint)

    def get_train_dataloader(self) -> list[dict[str, Any]]:
        return [{}] * self.plan.micro_batches

    def deal(self, make: Callable[[], list[T]]) -> list[T]:
        """This rank's share of a step's micro-batches, which the leader makes. It also sets the rate."""
        groups, size = self.optimizer.param_groups, self.team.size
        if self.team.leads:
            batches = make()
            return self.team.tell([(batches[rank::size], groups[0]["lr"]) for rank in range(size)])[0]
        if not (message := self.team.listen()):
            raise Stopped
        for group in groups:
            group["lr"] = message[1]
        return message[0]

    def accumulate(self, model: Any, placeholder: Any) -> Tensor:
        loss = Trainer.training_step(self, model, placeholder)  # TRL's own only times it
        self.gradients.accumulate()
        return loss

    def _clip_grad_norm(self, model: Any) -> None:
        """Done with the rest, below."""

    def _get_grad_norm(self, model: Any, grad_norm: None = None) -> Tensor:
        return self.gradients.finish(self.accelerator, self.optimizer.optimizer, self.args.max_grad_norm)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.team.shards:  # now, as a resume has loaded the master whole
            shard_master(self.policy)
        if self.optim == "muon":
            weights = [weight for weight in self.model.parameters() if weight.requires_grad]
            if any(weight.ndim != 2 for weight in weights):
                raise InputError("optim: muon trains matrices alone, and this run also trains vectors. Choose AdamW.")
            self.optimizer = torch.optim.Muon(
                weights,
                lr=self.args.learning_rate,
                weight_decay=self.args.weight_decay,
                momentum=MUON_MOMENTUM,
                adjust_lr_fn="match_rms_adamw",  # so that rates mean about the same for both
            )
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.schedule.is_plain:
            return super().create_scheduler(num_training_steps, optimizer)
        # Lengths differ and may change, so the library's curve is read at the share of a stage that is done.
        curve = super().create_scheduler(RATE_CURVE_POINTS, optimizer).lr_lambdas[0]
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer,
            lambda done: self.schedule.rate_after(done, lambda share: curve(share * RATE_CURVE_POINTS)),
        )
        return self.lr_scheduler

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        timed = {"step_time": time.perf_counter() - self.step_began} if "loss" in logs else {}
        super().log(logs | (self.gradients.metrics() if timed else {}) | timed, start_time)

    def store_flos(self) -> None:
        """Nothing counts them, and summing them would make the leader wait for its followers."""

    def evaluate(self, **_: Any) -> dict[str, float]:
        assert self.validator
        means = {f"eval_{name}": mean for name, mean in self.validator.validate(self.state.global_step).items()}
        self.log(means)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, means)
        return means

    def save_model(self, output_dir: str | Path, _internal_call: bool = False) -> None:
        save_weights(self.policy, Path(output_dir), self._gather("weights") if self.team.shards else None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = self._gather("optimiser") if self.team.shards else self.optimizer.state_dict()
        torch.save(state, Path(output_dir, OPTIMIZER_NAME))
        torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        if self.gradients.scaler.is_enabled():
            torch.save(self.gradients.scaler.state_dict(), Path(output_dir, SCALER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        def read(name: str) -> Any:
            return torch.load(Path(checkpoint, name), map_location="cpu", weights_only=True)

        if self.team.shards:
            load_own_slices(self.optimizer, read(OPTIMIZER_NAME))
        else:
            self.optimizer.load_state_dict(read(OPTIMIZER_NAME))
        self.lr_scheduler.load_state_dict(read(SCHEDULER_NAME))
        if Path(checkpoint, SCALER_NAME).exists():
            self.gradients.scaler.load_state_dict(read(SCALER_NAME))

    def _load_scaler(self, checkpoint: str) -> None:
        """Accelerate's, which needs a GPU and autocast. Ours is loaded above."""

    def _keep_gathered(self, state: Any) -> None:
        self._gathered = gathered(state)  # a service's result would be pickled

    def _gather(self, service: str) -> Any:
        self.team.call(service)
        state, self._gathered = self._gathered, None
        return state


class _WorkingCopy(TrainerCallback):
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        refresh_working_copy(self.policy)  # a resume has just loaded the master
        if self.policy.master and args.gradient_checkpointing:  # Trainer turned it on for the master alone
            self.policy.model.train().gradient_checkpointing_enable()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        refresh_working_copy(self.policy)
