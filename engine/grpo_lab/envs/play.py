"""What only Play reads. An episode needs no further base class for it: it defines `picture`, `moves`, both or neither.

An environment may also set `reply_hint`, a text that tells a person what to type.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from grpo_lab.envs.contract import Episode

MOVE_WAS_REPLACED = "move_was_replaced"  # a fact of an Outcome, in a game that plays another move for an illegal one


class Control(NamedTuple):
    name: str
    choices: Sequence[str]  # the first is the default, and a person may type another


class Move(NamedTuple):
    """A reply that Play offers as a form. Each `<name>` in it is filled from the control of that name."""

    label: str
    reply: str
    controls: Sequence[Control] = ()
    other_names: Sequence[str] = ()  # a move without controls can be typed as its label, or as one of these


@runtime_checkable
class HasPicture(Protocol):
    def picture(self, reveal: bool) -> str:
        """The state as HTML; hidden state only if `reveal`."""


@runtime_checkable
class HasMoves(Protocol):
    def moves(self) -> Sequence[Move]:
        """What a person can do now, so that they need not type it. It must give no hidden state away."""


def picture_of(episode: Episode, reveal: bool) -> str:
    if isinstance(episode, HasPicture) and callable(episode.picture):
        return episode.picture(reveal)
    return ""


def moves_of(episode: Episode) -> Sequence[Move]:
    if isinstance(episode, HasMoves) and callable(episode.moves):  # a game may well keep a list of that name
        return episode.moves()
    return ()


def reply_meant(typed: str, moves: Sequence[Move]) -> str:
    """The reply of the move that `typed` names, or else `typed` itself."""
    name = typed.strip()
    plain = [move for move in moves if not move.controls]
    named = [move for move in plain if name in (move.label, *move.other_names)]
    if not named:  # case comes second, as it can tell two moves apart: bxc3 and Bxc3
        named = [move for move in plain if name.casefold() in map(str.casefold, (move.label, *move.other_names))]
    return named[0].reply if len(named) == 1 else typed
