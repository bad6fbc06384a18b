"""Choosing who is in a pane: any run's base, start or checkpoint, or one of a tab's own players."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from grpo_lab.runs.choices import ModelChoice, base_choice, checkpoint_names, choose
from grpo_lab_ui.web.context import Context, run_choices


class Picker:
    def __init__(
        self,
        context: Context,
        tab: gr.Tab,
        name: str,
        preferred: tuple[str, ...],
        others: Callable[[str | None], list[str]] = lambda _: [],
    ) -> None:
        """Opens on the first of `preferred` that the run has."""
        self.context, self.preferred, self.others = context, preferred, others
        with gr.Row():
            self.which = gr.Dropdown([], label=name, allow_custom_value=True, min_width=140, scale=2)
            self.run = gr.Dropdown([], label="From run", allow_custom_value=True, min_width=200, scale=3)
        followed = gr.State()
        own = [self.run, self.which]
        context.refreshes[tab.label].listen(self._follow, [context.selected, followed, *own], [*own, followed])
        self.run.input(self._offer, [context.selected, *own], self.which, trigger_mode="always_last", **context.QUIET)
        # A run in progress keeps adding checkpoints.
        self.which.focus(
            lambda *ids: gr.update(choices=self._names(*ids)),
            [context.selected, self.run],
            self.which,
            **context.QUIET,
        )

    def model(self, values: dict[Any, Any]) -> ModelChoice:
        run = self.context.find(values[self.run])
        config = self.context.config_of(values[self.run])
        choice = choose(run, values[self.which] or "") if run else base_choice(config)
        label = choice.label
        for source in filter(None, (config.adapter, config.model)):
            label = label.replace(source, self.context.public_name(source))
        return choice._replace(label=label)

    def _names(self, selected: str | None, run_id: str | None) -> list[str]:
        run = self.context.find(run_id)
        return [*(checkpoint_names(run) if run else ["base"]), *self.others(selected)]

    def _default(self, names: list[str]) -> str:
        return next((name for name in self.preferred if name in names), names[0])

    def _offer(self, selected: str | None, run_id: str | None, current: str | None, wanted: str | None = None) -> Any:
        names, wanted = self._names(selected, run_id), wanted or current
        return _moving(current, wanted if wanted in names else self._default(names), choices=names)

    def _follow(self, selected: str | None, followed: Any, run_id: str | None, current: str | None) -> tuple[Any, ...]:
        """Move to a newly selected run, or to a better default, but keep what the person chose."""
        earlier_run, earlier_default = followed or ("", None)
        default = self._default(self._names(selected, selected))
        moves = selected != earlier_run or (run_id == selected and current == earlier_default)
        source, runs = selected if moves else run_id, run_choices(self.context.store)
        return (
            _moving(run_id, source, choices=runs, visible=bool(runs)),
            self._offer(selected, source, current, default if moves else None),
            (selected, default),
        )


def _moving(current: str | None, wanted: str | None, **changes: Any) -> Any:
    """An unchanged value is not sent back, as it would undo a choice made in the meantime."""
    return gr.update(**changes) if wanted == current else gr.update(value=wanted, **changes)
