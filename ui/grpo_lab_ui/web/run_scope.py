"""What a tab holds belongs to the selected run, and goes when another is selected or the run is gone.

A scope takes in every component that its tab has so far, so a new one needs no marking. The tab's handlers listen
through it. They take and return dicts by component, and a LabError becomes the tab's problem.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr
from gradio.components import Component

from grpo_lab.core.errors import LabError
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.form.labels import in_page_words
from grpo_lab_ui.web.markup import Html, note
from grpo_lab_ui.web.selection import exists

Values = dict[Any, Any]
Handler = Callable[[Values], Values | Iterator[Values]]


@dataclass
class _Owners:
    """Whose things one browser's tab holds now. All of that browser's handlers share this object."""

    run: tuple[str | None, bool] | None = None  # its id, and whether it exists
    fields: list[Any] | None = None  # the values of the fields that were named to `tie`


class RunScope:
    def __init__(self, context: Context, tab: gr.Tab, problem: gr.HTML, keeping: Collection[Any] = ()) -> None:
        """`keeping` are the components, or whole rows and columns, that are the person's and not a run's."""
        self.context, self.refresh, self.problem = context, context.refreshes[tab.label], problem
        self.owned = list(_components_in(tab.children, without=keeping))
        self.outputs = [*self.owned, *_components_in(keeping), self.refresh.signal]
        self.fields: Sequence[Any] = ()
        self.tied: Sequence[Any] = ()
        self.owners = gr.State(_Owners())

    def tie(self, components: Sequence[Any], to: Sequence[Any]) -> None:
        """These also go when one of the fields `to` changes, like a checkpoint. Call it before `draw` and `on`."""
        self.tied, self.fields = components, to

    def draw(self, handler: Handler, inputs: Collection[Any], also_on: Sequence[Any] = ()) -> None:
        """The tab's one view: called when the tab opens, and when the run or a tied field changes."""
        triggers = [*also_on, *(field.change for field in self.fields)]
        listener = self._listener(handler, is_view=True)
        self.refresh.listen(listener, self._inputs(inputs), self.outputs, also_on=triggers)

    def on(
        self, triggers: Sequence[Any], handler: Handler, inputs: Collection[Any], also: Sequence[Any] = (), **how: Any
    ) -> Any:
        """An action, which may also change the outputs `also`. It is not done for a run that the tab is yet to show."""
        listener = self._listener(handler, is_view=False)
        return gr.on(triggers, listener, self._inputs(inputs), [*self.outputs, *also], **self.context.QUIET, **how)

    def cleared(self) -> Values:
        """For a view to return when it cannot show the run."""
        return _as_built(self.owned)

    def is_current(self, values: Values) -> bool:
        """Whether the tab still shows what an action that began with these values was for."""
        return not self._moved_on(values)

    def _inputs(self, inputs: Collection[Any]) -> set[Any]:
        return {self.context.selected, self.owners, *self.fields, *inputs}

    def _listener(self, handler: Handler, is_view: bool) -> Handler:
        """Gradio streams only from a generator function, and streaming costs a poll an extra message."""
        if inspect.isgeneratorfunction(handler):
            return partial(self._stream, handler, is_view)
        return partial(self._answer, handler, is_view)

    def _answer(self, handler: Handler, is_view: bool, values: Values) -> Values:
        merged: Values = {}
        for updates in self._stream(handler, is_view, values):
            for component, update in updates.items():
                if component in merged:
                    update = _as_update(merged[component]) | _as_update(update)
                merged[component] = update
        return merged or gr.skip()

    def _stream(self, handler: Handler, is_view: bool, values: Values) -> Iterator[Values]:
        owners: _Owners = values[self.owners]
        run_id = values[self.context.selected]
        run = (run_id, exists(self.context, run_id))
        is_another_run = owners.run not in (None, run)
        if is_another_run and not is_view:
            yield self.refresh.trigger()
            return
        cleared = self.cleared() if is_another_run else {}
        values = updated(values, cleared)
        fields = [values[field] for field in self.fields]
        if owners.fields not in (None, fields):
            cleared = _as_built(self.tied) | cleared
            values = updated(values, cleared)
        owners.run, owners.fields = run, fields
        if cleared:
            yield cleared

        for updates in self._updates_of(handler, values):
            gone = () if is_view else self._moved_on(values)
            current = {component: update for component, update in updates.items() if component not in gone}
            if gone and not current:
                return
            if current:
                yield current

    def _updates_of(self, handler: Handler, values: Values) -> Iterator[Values]:
        try:
            answer = handler(values)
            yield from [answer] if isinstance(answer, dict) else answer
        except LabError as error:
            yield {self.problem: problem_note(error)}

    def _moved_on(self, values: Values) -> Collection[Any]:
        """The components that have passed to another owner since a handler was called with these values."""
        owners: _Owners = values[self.owners]
        run_id = values[self.context.selected]
        if owners.run is not None and owners.run[0] != run_id:
            return self.owned
        if owners.fields != [values[field] for field in self.fields]:
            return self.tied
        return ()


def problem_note(error: LabError) -> Html:
    return note(in_page_words(error), "bad")


def updated(values: Values, updates: Values) -> Values:
    """The inputs as they will be once the browser has these updates."""
    values = dict(values)
    for component in values.keys() & updates.keys():
        values[component] = _as_update(updates[component]).get("value", values[component])
    return values


def _as_update(update: Any) -> dict[str, Any]:
    is_one = isinstance(update, dict) and update.get("__type__") == "update"
    return update if is_one else gr.update(value=update)


def _as_built(components: Collection[Any]) -> Values:
    updates = {}
    for component in components:
        update = gr.update()
        if isinstance(component, Component):
            update["value"] = deepcopy(component.value)
        if isinstance(component, gr.Button):
            update["interactive"] = True
        if component.visible is False:
            update["visible"] = False
        updates[component] = update
    return updates


def _components_in(blocks: Collection[Any], without: Collection[Any] = ()) -> Iterator[Any]:
    """With the rows, columns and folds that begin hidden."""
    for block in blocks:
        if block in without or isinstance(block, gr.Timer):
            continue
        if isinstance(block, Component):
            yield block
            continue
        if isinstance(block, gr.Row | gr.Column | gr.Accordion) and not block.visible:
            yield block
        yield from _components_in(block.children, without)
