"""What the owners' and the visitors' pages share: a header with the selected run, and the context of each tab."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr

from grpo_lab.config.loading import load_config
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.hardware import suggested_preset
from grpo_lab.inference.client import Inference
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import phase_and_count
from grpo_lab.runs.store import RunStore
from grpo_lab.runs.sweeps import with_sweeps_in_order
from grpo_lab_ui.web.markup import Html, join, tag
from grpo_lab_ui.web.visitors.identity import has_sign_in

TAGLINE = "RL-tune a small model, and learn whether it really improved."
REFRESH_SECONDS = 5
# By default a listener serves one browser at a time, behind a spinner.
QUIET: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": None, "api_visibility": "private"}


class Refresh:
    """Tells a tab to draw itself when it opens, and when another run is selected while it is open.

    Gradio runs one event's listeners in turn, each waiting for the last one's answer, while different events' answers
    arrive in any order. So each view has a single listener, on its tab's refresh, and that listener leaves alone any
    field that it has no news for: the person may have changed it since the request was sent.
    """

    def __init__(self, label: str, open_tab: gr.Textbox) -> None:
        self.label, self.open_tab = label, open_tab
        self.signal = gr.Textbox("", label=f"{label} refresh", visible="hidden")

    def trigger_on(self, *triggers: Any) -> None:
        """The browser decides whether the tab is open, without waiting for the server."""
        if_open = f"(open, last) => open === {self.label!r} ? String(Math.random()) : last"
        gr.on(triggers, None, [self.open_tab, self.signal], self.signal, js=if_open)

    def trigger_every(self, seconds: float) -> None:
        self.trigger_on(gr.Timer(seconds).tick)

    def trigger(self) -> dict[Any, str]:
        """For a handler to return, once it has changed what the tab shows."""
        return {self.signal: secrets.token_hex(8)}

    def listen(self, draw: Callable[..., Any], inputs: Any, outputs: Any, also_on: Sequence[Any] = ()) -> Any:
        """One call at a time, and a last one with the newest inputs."""
        return gr.on([self.signal.change, *also_on], draw, inputs, outputs, trigger_mode="always_last", **QUIET)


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


class Page(gr.Blocks):
    def __init__(self) -> None:
        # Downloads can be whole models, so Gradio's cache is cleared of day-old files. A run keeps its own copies.
        super().__init__(title="GRPO Lab", analytics_enabled=False, delete_cache=(3600, 86400))

    def handle_streaming_diffs(self, *arguments: Any, final: bool, **keywords: Any) -> list[Any]:
        """Gradio repeats a generator's last update when it ends, which would undo whatever happened in between."""
        updates = super().handle_streaming_diffs(*arguments, final=final, **keywords)
        return [gr.skip() for _ in updates] if final else updates


def lay_out(
    builders: Mapping[str, Callable[[Context, gr.Tab], None]],
    store: RunStore,
    inference: Inference,
    for_visitors: bool = False,
) -> Context:
    with gr.Row(elem_id="header"):
        heading = gr.HTML(_heading([]), scale=1)
        selected = gr.Dropdown([], label="Run", allow_custom_value=True, interactive=True, scale=1, elem_id="run")
        if has_sign_in() and not for_visitors:
            gr.Button("Sign out", link="/logout", size="sm", scale=0, min_width=90)
    # Outside the Tabs, which would count them as tabs.
    open_tab, cloning = gr.Textbox(next(iter(builders)), label="Open tab", visible="hidden"), gr.State()
    refreshes = {label: Refresh(label, open_tab) for label in builders}
    for refresh in refreshes.values():  # ahead of any listener that waits for the server
        refresh.trigger_on(selected.change)
    with gr.Tabs() as tabs:
        context = Context(store, inference, tabs, selected, open_tab, refreshes, cloning, for_visitors)
        for label, build in builders.items():
            with gr.Tab(label, id=label) as tab:
                tab.select(None, None, open_tab, js=f"() => {label!r}")
                refreshes[label].trigger_on(tab.select)
                build(context, tab)
    # Runs also come from the command line and other browsers.
    selected.focus(lambda: gr.update(choices=run_choices(store)), outputs=selected, **context.QUIET)
    if not for_visitors:
        # Any call also makes Gradio's client read an answer that came just as its last stream closed.
        gr.Timer(REFRESH_SECONDS).tick(lambda: _heading(store.queue()), outputs=heading, **context.QUIET)
    return context


def run_choices(store: RunStore) -> list[tuple[str, str]]:
    return [(run.label(), run.id) for run in with_sweeps_in_order(store.runs())]


def _heading(queue: list[Run]) -> Html:
    """Every tab shows that the machine is busy, and with what."""
    line = TAGLINE
    if queue:
        waiting = f" · {len(queue) - 1} more queued" if len(queue) > 1 else ""
        line = f"In progress · {phase_and_count(queue[0].status().progress)}{waiting}"
    return join(tag("h1", "GRPO Lab"), tag("p", line))
