"""Moving Play's two sides on: each in its own copy of an episode, or in turns in one game."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest
from typing import Any

from grpo_lab.core.messages import Reply
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import PlayRequest, Scripted
from grpo_lab.runs.choices import ModelChoice
from grpo_lab_ui.web.play_view import Side

Player = ModelChoice | Scripted | Reply | None


@dataclass
class Match:
    terms: tuple[Any, ...] = ()  # a change to any of them starts the episode again
    sides: list[Side] = field(default_factory=list)
    shared: list[Reply] = field(default_factory=list)  # both sides' replies, when they play each other

    def continued(self) -> "Match":
        return Match(self.terms, [replace(side, turns=list(side.turns)) for side in self.sides], list(self.shared))


@dataclass
class Table:
    """One browser's. Each action puts a match of its own here, and stops playing once another has replaced it."""

    match: Match = field(default_factory=Match)
    revealed: bool = False


def side_by_side(inference: Inference, match: Match, request: PlayRequest, players: list[Player]) -> Iterator[None]:
    """Yields whenever there is something new to show."""
    streams = []
    for side, player in zip(match.sides, players, strict=True):
        acting = None if request.steps == 0 else player
        wanted = side.wants_a_scene(acting is not None)
        streams.append(inference.stream(request._replace(history=side.history, player=acting)) if wanted else iter(()))
    yield
    for scenes in zip_longest(*streams):
        for side, scene in zip(match.sides, scenes, strict=True):
            if scene:
                side.enter(scene)
        yield


def in_turns(inference: Inference, match: Match, request: PlayRequest, players: list[Player]) -> Iterator[None]:
    """A step is a move by each. It ends sooner if it comes to a person who has yet to choose."""
    for ply in count():
        mover = len(match.shared) % 2
        player = players[mover] if request.steps is None or ply < 2 * request.steps else None
        if not match.sides[mover].wants_a_scene(player is not None):
            break
        for scene in inference.stream(request._replace(history=tuple(match.shared), player=player, steps=1)):
            match.sides[mover].enter(scene)
            match.sides[1 - mover].enter(scene._replace(turn=None))
            match.shared += scene.turn[:1] if scene.turn else []
        yield
    yield
