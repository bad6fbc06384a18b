"""Play: two policies step the same seeded episode, side by side."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.inference.messages import PlayersRequest, PlayRequest, Scripted
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.markup import note
from grpo_lab_ui.web.match import Match, Player, Table, in_turns, side_by_side
from grpo_lab_ui.web.move_form import MoveForm
from grpo_lab_ui.web.picker import Picker
from grpo_lab_ui.web.play_view import Side
from grpo_lab_ui.web.visitors.inference import takes_typed_moves

PERSON = "you"
SETTING_UP = note("Setting up the episode…")


def build(context: Context, tab: gr.Tab) -> None:
    def scripted_and_hint(run_id: str | None) -> tuple[list[str], str]:
        try:
            return next(context.inference.stream(PlayersRequest(context.config_of(run_id))))
        except LabError:
            return [], ""  # starting the episode meets the same error, and shows it

    def other_players(run_id: str | None) -> list[str]:
        can_type = not context.for_visitors or takes_typed_moves(context.config_of(run_id))
        return [*([PERSON] if can_type else []), *scripted_and_hint(run_id)[0]]

    with gr.Row(equal_height=True):
        episode = gr.Number(
            0, precision=0, label="Episode", info="Each number is a problem kept out of training.", min_width=120
        )
        greedy = gr.Checkbox(label="Greedy", info="Models take their likeliest token.", min_width=120)
        versus = gr.Checkbox(
            label="Play each other", info="One game, in turns; left begins.", visible=False, min_width=120
        )
        reveal = gr.Checkbox(
            label="Reveal hidden state", info="What only the oracle, a script that cheats, sees.", min_width=120
        )
    with gr.Row():
        step = gr.Button("Step", variant="primary")
        finish = gr.Button("Play to the end")
        restart = gr.Button("Restart")
    problem = gr.HTML(elem_id="play-problem")
    pickers, forms, panes = [], [], []
    with gr.Row():
        for side, preferred in (("Left", ("base",)), ("Right", ("trained", "start", "heuristic"))):
            with gr.Column():
                pickers.append(Picker(context, tab, f"{side} player", preferred, other_players))
                panes.append(gr.HTML(SETTING_UP, elem_id=f"play-{side.lower()}"))
                forms.append(MoveForm(side.lower(), context.QUIET))
    state, boxes = gr.State(Table()), [form.reply for form in forms]

    def player_of(values: dict[Any, Any], side: int, scripted: list[str], steps: int | None) -> tuple[str, Player]:
        name, typed = values[pickers[side].which], values[boxes[side]]
        if name == PERSON:
            if steps == 1 and not typed.strip():
                raise InputError("Choose your move or type your reply first, or choose another player.")
            return "You", Reply(typed) if steps == 1 else None
        if name in scripted:
            return f"Scripted: {name}", Scripted(name)
        choice = pickers[side].model(values)
        return choice.label, choice

    def advance(steps: int | None, again: bool, values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        table, config = values[state], context.config_of(values[context.selected])
        names = [(values[picker.run], values[picker.which]) for picker in pickers]
        game = ENVIRONMENTS[config.env.name].versus
        is_duel = bool(game) and values[versus]
        terms = (values[context.selected], values[episode], names, is_duel)
        is_new = again or terms != table.match.terms
        was_revealed, table.revealed = table.revealed, values[reveal]
        if not all(which for _, which in names) or (steps == 0 and not is_new):
            # The pickers are still being filled, or the game is the same: any play goes on, and typed text stays.
            yield gr.skip() if was_revealed == table.revealed else show(table)
            return
        match = Match(terms, [Side("", config.weights) for _ in names]) if is_new else table.match.continued()
        table.match = match
        yield {versus: gr.update(visible=bool(game)), problem: note("Loading…" if steps == 0 else "Playing…", "busy")}
        try:
            if values[episode] is None or values[episode] < 0:
                raise InputError("Episode: give a whole number from 0 up.")
            scripted, hint = scripted_and_hint(values[context.selected])
            waits = [is_duel and side != len(match.shared) % 2 for side in range(len(names))]
            players = [player_of(values, side, scripted, 0 if waiting else steps) for side, waiting in enumerate(waits)]
            for side, (label, _) in zip(match.sides, players, strict=True):
                side.label = label
            played = config.model_copy(update={"env": config.env.model_copy(update=game)}) if is_duel else config
            request = PlayRequest(played, values[episode], (), None, steps, values[greedy])
            play = in_turns if is_duel else side_by_side
            for _ in play(context.inference, match, request, [each for _, each in players]):
                if table.match is not match:
                    return
                if steps != 0:
                    yield show(table)
            ending = {problem: ""}
            for form, side, (_, which) in zip(forms, match.sides, names, strict=True):
                ending |= form.offering(side.scene.moves if side.scene else (), hint, which == PERSON)
        except LabError as error:
            ending = {problem: note(str(error), "bad")}
            if not all(side.scene for side in match.sides):
                match.terms = ()  # so that the next look tries again
        if table.match is match:
            yield show(table) | ending

    def show(table: Table) -> Any:
        views = {pane: side.view(table.revealed) for pane, side in zip(panes, table.match.sides, strict=False)}
        return views or gr.skip()

    choosers = [control for picker in pickers for control in (picker.run, picker.which)]
    inputs = {context.selected, episode, greedy, versus, reveal, state, *boxes, *choosers}
    outputs = [problem, versus, *(output for form in forms for output in form.outputs), *panes]
    moves = [step.click, *(event for form in forms for event in (form.reply.submit, form.play.click))]
    gr.on(moves, partial(advance, 1, False), inputs, outputs, **context.QUIET)
    finish.click(partial(advance, None, False), inputs, outputs, **context.QUIET)
    restart.click(partial(advance, 0, True), inputs, outputs, **context.QUIET)
    changes = [episode.change, versus.input, reveal.change, *(control.change for control in choosers)]
    context.refreshes[tab.label].listen(partial(advance, 0, False), inputs, outputs, also_on=changes)
