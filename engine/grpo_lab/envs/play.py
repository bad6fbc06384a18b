"""What only Play reads. An episode needs no further base class for it: it defines `picture`, `moves`, both or neither.

An environment may also set `reply_hint`, a text that tells a person what to type.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from grpo_lab.envs.contract import Episode


class Control(NamedTuple):
    name: str
    choices: Sequence[str]  # the first is the default, and a person may type another


class Move(NamedTuple):
    """A reply that Play offers as a form. Each `<name>` in it is filled from the control of that name."""

    label: str
    reply: str
    controls: Sequence[Control] = ()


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
