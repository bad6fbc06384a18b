"""Telling a tab when to draw itself.

Gradio runs one event's listeners in turn, each waiting for the last one's answer, while different events' answers
arrive in any order. So each view has a single listener, on its tab's refresh, and that listener leaves alone any field
that it has no news for: the person may have changed it since the question was sent.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

# By default a listener serves one browser at a time, behind a spinner.
QUIET: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": None, "api_visibility": "private"}


class Refresh:
    """Given when its tab opens, and when another run is selected while it is open. The browser decides, at once."""

    def __init__(self, label: str, open_tab: gr.Textbox) -> None:
        self.label, self.open_tab = label, open_tab
        self.signal = gr.Textbox("", label=f"{label} refresh", visible="hidden")

    def give_on(self, *triggers: Any) -> None:
        if_open = f"(open, last) => open === {self.label!r} ? String(Math.random()) : last"
        gr.on(triggers, None, [self.open_tab, self.signal], self.signal, js=if_open)

    def give_every(self, seconds: float) -> None:
        self.give_on(gr.Timer(seconds).tick)

    def given(self) -> dict[Any, str]:
        """For a handler to return, once it has changed what the tab shows."""
        return {self.signal: secrets.token_hex(8)}

    def draws(self, draw: Callable[..., Any], inputs: Any, outputs: Any, also_on: Sequence[Any] = ()) -> Any:
        """One call at a time, and a last one with the newest inputs."""
        return gr.on([self.signal.change, *also_on], draw, inputs, outputs, trigger_mode="always_last", **QUIET)
