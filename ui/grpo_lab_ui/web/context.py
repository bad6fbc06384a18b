"""What every tab is given."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr

from grpo_lab.config.loading import load_config
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.hardware import suggested_preset
from grpo_lab.inference.client import Inference
from grpo_lab.runs.run import Run
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.refresh import QUIET, Refresh


@dataclass(frozen=True)
class Context:
    store: RunStore
    inference: Inference
    tabs: gr.Tabs
    selected: gr.Dropdown  # the run's id, which every tab follows
    open_tab: gr.Textbox  # its label
    refreshes: dict[str, Refresh]  # by the tab's label
    cloning: gr.State  # set it with `clone`, and Train fills its form
    for_visitors: bool = False  # the store and the inference then enforce their limits

    QUIET: ClassVar[dict[str, Any]] = QUIET

    def find(self, run_id: str | None) -> Run | None:
        return self.store.find(run_id or "")

    def public_name(self, source: str) -> str:
        """A model's or an adapter's Hub id. A folder's path, which may also name another run, is not for visitors."""
        return "a local model" if self.for_visitors and Path(source).is_absolute() else source

    def clone(self, run_id: str, changes: dict[str, Any]) -> dict[Any, Any]:
        # With something new each time, as an equal value would not count as a change.
        return {self.cloning: (run_id, changes, secrets.token_hex()), self.tabs: gr.update(selected="Train")}

    def config_of(self, run_id: str | None) -> RunConfig:
        """Before the first run, Chat and Play use the suggested preset's model and environment."""
        run = self.find(run_id)
        return run.config if run else load_config(suggested_preset())


def run_choices(store: RunStore) -> list[tuple[str, str]]:
    return [(run.label(), run.id) for run in store.runs()]
