"""Giving a finished run more GRPO. It goes on from its last checkpoint, with its optimiser and its KL reference."""

from grpo_lab.config.loading import override, store_settings
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import append_record, remove_folder
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.run import Run


def extend_run(run: Run, steps: int | None = None, minutes: float | None = None) -> Run:
    """Queues it again. Given both, it ends at whichever comes first."""
    if steps is None and minutes is None:
        raise InputError("Say how many more steps or minutes the run gets.")
    if any(more is not None and not more > 0 for more in (steps, minutes)):
        raise InputError("More steps or minutes must be above 0.")
    check_unchanged(run)
    with run.editing_status() as status:
        if status.state != "finished":
            raise InputError(f"Only a finished run can be given more, and run {run.id} is {status.state}.")
        done = run.saved_step()
        length = {
            "train.epochs": None,
            "train.max_steps": steps and done + steps,
            "train.max_minutes": minutes and round(status.seconds_spent / 60 + minutes, 3),
        }
        override(run.config, length)  # refuses a length past the limits
        append_record(run.extensions_log, {"step": done, "steps": steps, "minutes": minutes})
        store_settings(run.folder / "config.toml", length)
        if run.final_adapter.exists():  # a copy of the last checkpoint, and the sign that training is over
            remove_folder(run.final_adapter)
        run.requeue(status)
    return Run(run.folder)
