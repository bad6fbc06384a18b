"""`grpo-lab predict`."""

from grpo_lab import api


def predict(run_id: str, source: str, target: str, checkpoint: str, sheet: str | None, overwrite: bool) -> None:
    print(api.predict(run_id, source, target, checkpoint=checkpoint, sheet=sheet, overwrite=overwrite))
