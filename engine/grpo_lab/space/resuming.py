"""Resuming runs with nobody there. A run that keeps dying in one place must not be billed for ever."""

import json

from grpo_lab.core.failures import Failure
from grpo_lab.core.files import write_text
from grpo_lab.runs.run import Run

MOST_RESUMES = 3  # without a new checkpoint
COUNT_FILE = "resumes.json"


def was_cut_short(run: Run) -> bool:
    """By a kill or by the app's closing, and not by a person or an error."""
    return run.status().state in ("interrupted", "stopped") and not run.stop_requested


def resume_by_itself(run: Run) -> None:
    status, file = run.status(), run.folder / COUNT_FILE
    place = [max(run.checkpoints("warm_start"), default=0), run.start_adapter.exists(), run.saved_step()]
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    count = (earlier["count"] if earlier.get("place") == place else 0) + (status.state == "interrupted")
    gives_up = count > MOST_RESUMES
    write_text(file, json.dumps({"place": place, "count": 0 if gives_up else count}))
    if not gives_up:
        run.resume()
    with run.editing_status() as edited:
        edited.queued_at = status.queued_at  # it keeps its place in the queue
        if gives_up:
            edited.state = "failed"
            edited.failure = Failure(
                cause=f"It was interrupted {count} times with no new checkpoint, so it is no longer resumed by itself.",
                remedy="Memory probably runs out: choose larger hardware and resume, or start a smaller run.",
            )
