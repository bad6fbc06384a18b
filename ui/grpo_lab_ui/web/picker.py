"""Choosing who is in a pane: any run's base, start or checkpoint, or one of a tab's own players."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError
from grpo_lab.runs.choices import ModelChoice, base_choice, checkpoint_names, choose
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.context import Context, run_choices
from grpo_lab_ui.web.run_scope import Values
from grpo_lab_ui.web.run_words import recommendation
from grpo_lab_ui.web.selection import named_run

RUNS_DEFAULT = "(the run's default checkpoint)"


class Picker:
    def __init__(
        self,
        context: Context,
        name: str,
        preferred: tuple[str, ...],
        others: Callable[[str | None], list[str]] = lambda _: [],
    ) -> None:
        """Opens on the first of `preferred` that the run has."""
        self.context, self.preferred, self.others = context, preferred, others
        with gr.Row():
            self.which = gr.Dropdown([], label=name, allow_custom_value=True, min_width=190, scale=2)
            self.run = gr.Dropdown([], label="From run", allow_custom_value=True, min_width=240, scale=3)
        self.advice = gr.HTML(elem_classes="advice")
        self.followed = gr.State((None, None))  # the run and its default, as of the last look
        self.fields = [self.run, self.which]
        self.inputs = [*self.fields, self.followed]
        # A run in progress keeps adding checkpoints.
        self.which.focus(self._choices, [context.selected, self.run], self.which, **context.QUIET)

    def model(self, values: Values) -> ModelChoice:
        run = named_run(self.context, values[self.run])
        if run is None and self.context.for_visitors:
            raise InputError("Choose a published run at the top.")
        config = self.context.config_of(values[self.run])
        choice = choose(run, values[self.which] or "") if run else base_choice(config)
        label = choice.label
        for source in filter(None, (config.adapter, config.model)):
            label = label.replace(source, self.context.public_name(source))
        return choice._replace(label=label)

    def follow(self, values: Values, is_in_use: bool) -> Values:
        """Keeps what the person chose. A default moves to a better one, unless a conversation or a game rests on it."""
        selected, current = values[self.context.selected], values[self.which]
        run = self.context.find(values[self.run]) or self.context.find(selected)
        run_id = run.id if run else None
        names = self._names(selected, run)
        default = self._default(run, names)
        earlier_run, earlier_default = values[self.followed]
        is_not_offered = not current or (run_id != earlier_run and current not in names)
        is_idle_default = (run_id, current) == (earlier_run, earlier_default) and not is_in_use
        wanted = default if is_not_offered or is_idle_default else current
        runs = run_choices(self.context.store)
        return {
            self.run: _moving(values[self.run], run_id, choices=runs, visible=bool(runs)),
            self.which: _moving(current, wanted, choices=names),
            self.advice: recommendation(run) if run else "",
            self.followed: (run_id, default),
        }

    def _choices(self, selected: str | None, run_id: str | None) -> Any:
        return gr.update(choices=self._names(selected, self.context.find(run_id)))

    def _names(self, selected: str | None, run: Run | None) -> list[str]:
        return [*(checkpoint_names(run) if run else ["base"]), *self.others(selected)]

    def _default(self, run: Run | None, names: list[str]) -> str:
        for name in self.preferred:
            if name == RUNS_DEFAULT and run:
                name = run.config.default_checkpoint
            if name in names:
                return name
        return names[0]


def _moving(current: str | None, wanted: str | None, **changes: Any) -> Any:
    """An unchanged value is not sent back, as it would undo a choice made in the meantime."""
    return gr.update(**changes) if wanted == current else gr.update(value=wanted, **changes)
