"""Moving Play's two sides on: each in its own copy of an episode, or in turns in one game."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.play import MOVE_WAS_REPLACED
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import PlayRequest, Scene, Scripted
from grpo_lab.runs.choices import ModelChoice
from grpo_lab_ui.web.play_view import Side

Player = ModelChoice | Scripted | Reply | None


@dataclass
class Match:
    terms: tuple[Any, ...] = ()  # a change to any of them starts the episode again
    sides: list[Side] = field(default_factory=list)
    is_duel: bool = False
    shared: list[Reply] = field(default_factory=list)  # both sides' replies, in a duel
    offered: dict[int, int] = field(default_factory=dict)  # by side, the position that its form was drawn for

    def continued(self) -> "Match":
        sides = [replace(side, turns=list(side.turns)) for side in self.sides]
        return replace(self, sides=sides, shared=list(self.shared), offered=dict(self.offered))

    def position(self, side: int) -> int:
        """The number of moves that have led to what that side sees."""
        return len(self.shared) if self.is_duel else len(self.sides[side].turns)

    def may_move(self, side: int) -> bool:
        if self.sides[side].scene is None or self.sides[side].is_over:
            return False
        return not self.is_duel or side == len(self.shared) % 2

    def play(self, inference: Inference, request: PlayRequest, players: list[Player]) -> Iterator[None]:
        """Yields whenever there is something new to show. A person's reply is played once, whatever `steps` is."""
        return (_in_turns if self.is_duel else _side_by_side)(inference, self, request, list(players))


@dataclass
class Table:
    """One browser's. Each action puts a match of its own here, and stops playing once another has replaced it."""

    match: Match = field(default_factory=Match)
    revealed: bool = False


def _side_by_side(inference: Inference, match: Match, request: PlayRequest, players: list[Player]) -> Iterator[None]:
    streams = []
    for side, player in zip(match.sides, players, strict=True):
        if not side.wants_a_scene(player is not None):
            streams.append(iter(()))
            continue
        steps = 1 if isinstance(player, Reply) else request.steps
        streams.append(inference.stream(request._replace(history=side.history, player=player, steps=steps)))
    for scenes in zip_longest(*streams):
        for side, scene, player in zip(match.sides, scenes, players, strict=True):
            if scene:
                _refuse_a_stand_in(scene, player)
                side.enter(scene)
        yield


def _in_turns(inference: Inference, match: Match, request: PlayRequest, players: list[Player]) -> Iterator[None]:
    """A step is a move by each. It ends sooner if it comes to a person who has yet to choose."""
    for ply in count():
        mover = len(match.shared) % 2
        player = players[mover] if request.steps is None or ply < 2 * request.steps else None
        if not match.sides[mover].wants_a_scene(player is not None):
            break
        for scene in inference.stream(request._replace(history=tuple(match.shared), player=player, steps=1)):
            _refuse_a_stand_in(scene, player)
            match.sides[mover].enter(scene)
            match.sides[1 - mover].enter(scene._replace(turn=None))
            match.shared += scene.turn[:1] if scene.turn else []
        if isinstance(player, Reply):
            players[mover] = None
        yield


def _refuse_a_stand_in(scene: Scene, player: Player) -> None:
    """A game may play a move of its own for a model that gives none. A person tries again instead."""
    if isinstance(player, Reply) and scene.turn and scene.turn[1].facts.get(MOVE_WAS_REPLACED):
        raise InputError(f"“{player.text[:60]}” is not a legal move here. Choose one from the list, or type it again.")
