"""What every tab is given."""

from dataclasses import dataclass
from typing import Any, ClassVar

import gradio as gr

from engine.config import RunConfig
from engine.config_files import load_config
from engine.errors import InputError
from engine.hardware import suggested_preset
from engine.inference.client import Inference
from engine.runs.run import Run
from engine.runs.store import RunStore


@dataclass(frozen=True)
class Context:
    store: RunStore
    inference: Inference
    tabs: gr.Tabs
    selected: gr.Dropdown  # the run's id, which every tab follows
    open_tab: gr.State  # the label of the last one clicked

    # By default a listener serves one browser at a time, behind a spinner.
    QUIET: ClassVar[dict[str, Any]] = {
        "show_progress": "hidden",
        "concurrency_limit": None,
        "api_visibility": "private",
    }

    def find(self, run_id: str | None) -> Run | None:
        try:
            return self.store.get(run_id or "")
        except InputError:
            return None

    def config_of(self, run_id: str | None) -> RunConfig:
        """Before the first run, Chat and Play use the suggested preset's model and environment."""
        run = self.find(run_id)
        return run.config if run else load_config(suggested_preset())


def run_choices(store: RunStore) -> list[str]:
    return [run.id for run in store.runs()]
