"""Play's form for a person: pick a move and its values, and the reply is written for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import gradio as gr

from grpo_lab.envs.play import Move
from grpo_lab_ui.web.markup import note

MOST_CONTROLS = 4
WAITING = note("It is the other side’s turn. Step plays it, and then your moves are offered here.", "plain")


class MoveForm:
    def __init__(self, side: str, quiet: Mapping[str, Any]) -> None:
        with gr.Column(visible=False, elem_id=f"form-{side}") as self.panel:
            # Not a Radio, whose choices the server checks against a list that it may not have yet.
            self.move = gr.Dropdown([], label=f"Your move ({side})", allow_custom_value=True)
            with gr.Row():
                self.controls = [
                    gr.Dropdown([], allow_custom_value=True, visible=False, interactive=True, min_width=110)
                    for _ in range(MOST_CONTROLS)
                ]
        self.reply = gr.Textbox("", label=f"Your reply ({side})", visible=False, max_lines=4)
        self.play = gr.Button("Play it", variant="primary", visible=False)
        self.waiting = gr.HTML(WAITING, visible=False)
        self.offered = gr.State([])
        wiring = {"trigger_mode": "always_last", **quiet}
        self.move.select(self._choose, [self.offered, self.move], [*self.controls, self.reply], **wiring)
        triggers = [event for control in self.controls for event in (control.select, control.change)]
        gr.on(triggers, self._write, [self.offered, self.move, self.reply, *self.controls], self.reply, **wiring)

    def offering(self, moves: Sequence[Move], hint: str, is_to_move: bool, is_waiting: bool) -> dict[Any, Any]:
        """With no move chosen, so that the order of the list gives nothing away. Both flags are of a person."""
        return {
            self.panel: gr.update(visible=is_to_move and bool(moves)),
            self.move: gr.update(choices=[move.label for move in moves], value=None),
            **{control: gr.update(visible=False) for control in self.controls},
            self.reply: gr.update(
                visible=is_to_move, value="", info="The form writes it, or type it." if moves else hint
            ),
            self.play: gr.update(visible=is_to_move),
            self.waiting: gr.update(visible=is_waiting),
            self.offered: list(moves),
        }

    def _choose(self, moves: list[Move], label: str | None) -> Any:
        if (move := _find(moves, label)) is None:
            return gr.skip()
        shown = {
            box: gr.update(
                visible=True, label=each.name, choices=list(dict.fromkeys(each.choices)), value=each.choices[0]
            )
            for box, each in zip(self.controls, move.controls, strict=False)
        }
        return {box: gr.update(visible=False) for box in self.controls} | shown | {self.reply: filled(move, [])}

    def _write(self, moves: list[Move], label: str | None, written: str, *values: str | None) -> Any:
        """The same text is not sent again: it could arrive after the move was played."""
        reply = filled(move, values) if (move := _find(moves, label)) else written
        return gr.skip() if reply == written else reply


def _find(moves: list[Move], label: str | None) -> Move | None:
    return next((move for move in moves if move.label == label), None)


def filled(move: Move, values: Sequence[str | None]) -> str:
    reply = move.reply
    for place, control in enumerate(move.controls):
        value = values[place] if place < len(values) else None
        reply = reply.replace(f"<{control.name}>", value or control.choices[0])
    return reply
