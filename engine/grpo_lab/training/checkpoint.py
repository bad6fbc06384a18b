"""Saving a stage's checkpoints, pruning them, and resuming from the latest.

One is a folder named after its step, with the trained weights. The latest also has the optimiser's state, which holds
the next step's rate, and in fp16 the loss scale. The files are the same however many processes wrote them.
"""

from pathlib import Path
from typing import Any

import torch

from grpo_lab.core.files import force_to_disk, remove_folder, rename_durably
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.distributed.sharding import gathered, load_own_slices
from grpo_lab.models.adapters import load_adapter_weights
from grpo_lab.models.all_weights import save_weights
from grpo_lab.models.policy import Policy
from grpo_lab.runs.run import Run, TrainingPhase

OPTIMIZER_FILE, SCALER_FILE = "optimizer.pt", "scaler.pt"


class Checkpoints:
    def __init__(self, run: Run, stage: TrainingPhase, policy: Policy, process_group: ProcessGroup) -> None:
        self.run, self.stage, self.policy, self.process_group = run, stage, policy, process_group
        self._first_step = max(run.checkpoints(stage), default=0)
        self._resumed = run.checkpoints(stage).get(self._first_step)
        self._gathered: Any = None
        process_group.services["gather"] = self._gather_here

    def load_weights(self) -> int:
        """Returns the step that they are from, or 0 if there is no checkpoint."""
        master = self.policy.master
        if self._resumed and master:
            # Through transformers, as the files may be several and name the weights otherwise.
            saved = type(master).from_pretrained(self._resumed, dtype=torch.float32, use_safetensors=True)
            master.load_state_dict(saved.state_dict())
        elif self._resumed:
            load_adapter_weights(self.policy.model, self._resumed)
        return self._first_step

    def load_optimizer(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        """These two are also what `save` saves from now on."""
        self._optimizer, self._scaler = optimizer, scaler
        if not self._resumed:
            return
        state = torch.load(self._resumed / OPTIMIZER_FILE, map_location="cpu", weights_only=True)
        if self.process_group.shards:
            load_own_slices(optimizer, state)
        else:
            optimizer.load_state_dict(state)
        if (self._resumed / SCALER_FILE).exists():
            scaler.load_state_dict(torch.load(self._resumed / SCALER_FILE, weights_only=True))

    def save(self, step: int) -> None:
        """It gets its name only when whole, so a kill costs nothing. Nothing is deleted until it is on the disk."""
        run, scratch = self.run, self.run.folder / ".saving"
        self.save_weights(scratch)
        state = self._gather("optimizer") if self.process_group.shards else self._optimizer.state_dict()
        torch.save(state, scratch / OPTIMIZER_FILE)
        if self._scaler.is_enabled():
            torch.save(self._scaler.state_dict(), scratch / SCALER_FILE)

        # A resume takes the logs to reach as far as the checkpoint.
        for log in run.folder.glob("*.jsonl"):
            force_to_disk(log)
        folder = run.checkpoint_folder(self.stage)
        folder.mkdir(parents=True, exist_ok=True)
        rename_durably(scratch, folder / str(step), within=run.folder)
        self._prune()

    def finish_last_save(self) -> None:
        """A kill may have come just after the latest checkpoint got its name."""
        if self._resumed:
            force_to_disk(self._resumed.parent)
            self._prune()

    def save_weights(self, folder: Path) -> None:
        save_weights(self.policy, folder, self._gather("weights") if self.process_group.shards else None)

    def _prune(self) -> None:
        checkpoints = list(self.run.checkpoints(self.stage).items())
        for _, older in checkpoints[:-1]:
            (older / OPTIMIZER_FILE).unlink(missing_ok=True)  # twice the weights' size, and only a resume needs it
        limit = self.run.config.train.save_total_limit
        if limit:
            best = self.run.best_step()
            for step, older in checkpoints[:-limit]:
                if step != best:
                    remove_folder(older)

    def _gather(self, what: str) -> Any:
        """Under FSDP, from every process's slices."""
        self.process_group.call("gather", [what] * self.process_group.size)
        state, self._gathered = self._gathered, None
        return state

    def _gather_here(self, what: str) -> None:
        if what == "weights":
            state = self.policy.trained_model.state_dict(keep_vars=True)
        else:
            state = self._optimizer.state_dict()
        self._gathered = gathered(state)  # not returned, as a service's result is pickled
