"""Play: two policies step the same seeded episode, side by side."""

from collections.abc import Iterator
from functools import partial

import gradio as gr

from grpo_lab.core.errors import InputError, LabError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.play import reply_meant
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.inference.messages import PlayersRequest, PlayRequest, Scripted
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.markup import note
from grpo_lab_ui.web.match import Match, Player, Table
from grpo_lab_ui.web.move_form import MoveForm
from grpo_lab_ui.web.picker import RUNS_DEFAULT, Picker
from grpo_lab_ui.web.play_view import Side
from grpo_lab_ui.web.run_scope import RunScope, Values, problem_note, updated
from grpo_lab_ui.web.selection import named_run
from grpo_lab_ui.web.visitors.inference import takes_typed_moves

PERSON = "you"
SETTING_UP = note("Setting up the episode…")


def build(context: Context, tab: gr.Tab) -> None:
    _Play(context, tab).listen()


class _Play:
    def __init__(self, context: Context, tab: gr.Tab) -> None:
        self.context = context
        with gr.Row(equal_height=True):
            info = "Each number is a problem kept out of training."
            self.episode = gr.Number(0, precision=0, label="Episode", info=info, min_width=140)
            self.greedy = gr.Checkbox(label="Greedy", info="Models take their likeliest token.", elem_classes="tick")
            info = "One game, in turns; left begins."
            self.versus = gr.Checkbox(label="Play each other", info=info, visible=False, elem_classes="tick")
            info = "What only the oracle, a script that cheats, sees."
            self.reveal = gr.Checkbox(label="Reveal hidden state", info=info, elem_classes="tick")
        with gr.Row():
            self.step = gr.Button("Step", variant="primary", min_width=80)
            self.finish = gr.Button("Play to the end", min_width=170)
            self.restart = gr.Button("Restart", min_width=110)
        self.problem = gr.HTML(elem_id="play-problem")
        self.pickers, self.forms, self.panes = [], [], []
        with gr.Row():
            for side, preferred in (("Left", ("base",)), ("Right", (RUNS_DEFAULT, "start", "heuristic"))):
                with gr.Column():
                    self.pickers.append(Picker(context, f"{side} player", preferred, self._other_players))
                    self.panes.append(gr.HTML(SETTING_UP, elem_id=f"play-{side.lower()}"))
                    self.forms.append(MoveForm(side.lower(), context.QUIET))
        self.table = gr.State(Table())
        self.scope = RunScope(context, tab, self.problem)

    def listen(self) -> None:
        scope, (left, right) = self.scope, self.pickers
        terms = [self.episode, self.versus, *left.fields, *right.fields]
        inputs = [*terms, self.greedy, self.reveal, self.table, *(form.reply for form in self.forms)]
        changes = [field.change for field in (*terms, self.reveal)]
        scope.draw(self._draw, [*inputs, *left.inputs, *right.inputs], also_on=changes)
        moves = [self.step.click]
        for form in self.forms:
            moves += [form.reply.submit, form.play.click]
        scope.on(moves, partial(self._advance, steps=1), inputs)
        scope.on([self.finish.click], partial(self._advance, steps=None), inputs)
        scope.on([self.restart.click], partial(self._advance, steps=0, again=True), inputs)

    def _draw(self, values: Values) -> Iterator[Values]:
        table, run_id = values[self.table], values[self.context.selected]
        try:
            run = named_run(self.context, run_id)
            config = self.context.config_of(run_id)
        except LabError as error:
            yield dict.fromkeys(self.panes, "") | {self.problem: problem_note(error)}
            return
        updates: Values = {self.versus: gr.update(visible=bool(ENVIRONMENTS[config.env.name].versus))}
        if run and config.eval.greedy and not values[self.pickers[0].which]:  # the first look at this run
            updates[self.greedy] = True
        for picker in self.pickers:
            updates |= picker.follow(values, is_in_use=any(side.turns for side in table.match.sides))
        yield updates
        values = updated(values, updates)
        if self._terms(values) != table.match.terms:
            yield from self._advance(values, steps=0)
        elif table.revealed != values[self.reveal]:  # any play goes on, and typed text stays
            table.revealed = values[self.reveal]
            yield self._show(table)

    def _advance(self, values: Values, steps: int | None, again: bool = False) -> Iterator[Values]:
        table, run_id = values[self.table], values[self.context.selected]
        named_run(self.context, run_id)
        if not all(values[picker.which] for picker in self.pickers):
            yield self.scope.refresh.trigger()
            return
        config, terms = self.context.config_of(run_id), self._terms(values)
        game = ENVIRONMENTS[config.env.name].versus if values[self.versus] else {}
        if again or terms != table.match.terms:
            match = Match(terms, [Side("", config.weights) for _ in self.pickers], is_duel=bool(game))
        else:
            match = table.match.continued()
        table.match, table.revealed = match, values[self.reveal]
        yield {self.problem: note("Loading…" if steps == 0 else "Playing…", "busy")}

        problem, (scripted, hint) = "", self._scripted_and_hint(run_id)
        played = config.model_copy(update={"env": config.env.model_copy(update=game)})
        request = PlayRequest(played, values[self.episode], (), None, steps, values[self.greedy])
        try:
            if request.episode is None or request.episode < 0:
                raise InputError("Episode: give a whole number from 0 up.")
            players = [self._seat(values, match, side, scripted) for side in range(len(self.pickers))]
            for _ in match.play(self.context.inference, request._replace(steps=0), [None] * len(players)):
                pass  # a person's reply is read against the opening scene
            if steps != 0:
                players = [player or self._typed(values, match, side, steps) for side, player in enumerate(players)]
                for _ in match.play(self.context.inference, request, players):
                    if table.match is not match:
                        return
                    yield self._show(table)
        except LabError as error:
            problem = problem_note(error)
            if not all(side.scene for side in match.sides):
                match.terms = ()  # so that the next look tries again
        if table.match is match:
            yield self._show(table) | self._offer(values, match, hint) | {self.problem: problem}

    def _terms(self, values: Values) -> tuple[object, ...]:
        players = [(values[picker.run], values[picker.which]) for picker in self.pickers]
        return values[self.context.selected], values[self.episode], values[self.versus], players

    def _seat(self, values: Values, match: Match, side: int, scripted: list[str]) -> Player:
        """Labels that side, and returns its player, or None for a person."""
        name = values[self.pickers[side].which]
        if name == PERSON:
            match.sides[side].label = "You"
            return None
        if name in scripted:
            match.sides[side].label = f"Scripted: {name}"
            return Scripted(name)
        choice = self.pickers[side].model(values)
        match.sides[side].label = choice.label
        return choice

    def _typed(self, values: Values, match: Match, side: int, steps: int | None) -> Reply | None:
        scene, typed = match.sides[side].scene, values[self.forms[side].reply]
        if scene is None or not match.may_move(side):
            return None
        if typed.strip():
            return Reply(reply_meant(typed, scene.moves))
        if steps is None and not match.is_duel:  # the other side plays out its own episode
            return None
        raise InputError("Choose your move or type your reply first, or choose another player.")

    def _offer(self, values: Values, match: Match, hint: str) -> Values:
        """A form is drawn anew only for a new position, so a move that has not been played stays in it."""
        updates: Values = {}
        for side, form in enumerate(self.forms):
            if match.offered.get(side) == match.position(side):
                continue
            match.offered[side], scene = match.position(side), match.sides[side].scene
            is_person = values[self.pickers[side].which] == PERSON
            is_to_move = is_person and match.may_move(side)
            is_waiting = is_person and match.is_duel and match.may_move(1 - side)
            updates |= form.offering(scene.moves if scene and is_to_move else (), hint, is_to_move, is_waiting)
        return updates

    def _show(self, table: Table) -> Values:
        return {pane: side.view(table.revealed) for pane, side in zip(self.panes, table.match.sides, strict=False)}

    def _scripted_and_hint(self, run_id: str | None) -> tuple[list[str], str]:
        try:
            return next(self.context.inference.stream(PlayersRequest(self.context.config_of(run_id))))
        except LabError:
            return [], ""  # starting the episode meets the same error, and shows it

    def _other_players(self, run_id: str | None) -> list[str]:
        can_type = not self.context.for_visitors or takes_typed_moves(self.context.config_of(run_id))
        return [*([PERSON] if can_type else []), *self._scripted_and_hint(run_id)[0]]
