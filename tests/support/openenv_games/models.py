from typing import Literal

from openenv.core.env_server import Action, Observation


class Move(Action):
    door: Literal["left", "right"]


class View(Observation):
    sign: str
    ticket: int
    style: float = 0.0
