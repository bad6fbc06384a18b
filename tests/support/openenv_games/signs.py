"""Environments that take no seed, and are told which task to set."""

from models import Move, View
from openenv.core.env_server import Environment, State


class Listed(Environment):
    def reset(self, room=0, sign="left"):
        return View(sign=sign, ticket=room)

    def step(self, action: Move):
        return View(sign="", ticket=0, reward=1.0, done=True)

    @property
    def state(self):
        return State()


class Catalogued(Listed):
    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return {"train": 6, "test": 3}[split]

    def reset(self, split="train", index=0):
        return View(sign=split, ticket=index)
