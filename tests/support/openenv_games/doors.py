"""Two rooms, each with a sign that names the door that pays."""

from random import Random

from models import Move, View
from openenv.core.env_server import Environment, State


class Doors(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.rng, self.rooms = Random(seed), 0
        return self._view()

    def step(self, action: Move, **_):
        self.rooms += 1
        return self._view(reward=float(action.door == self.sign), done=self.rooms == 2, style=0.25)

    def _view(self, **fields):
        self.sign = self.rng.choice(["left", "right"])
        return View(sign=self.sign, ticket=self.rng.randrange(10**6), **fields)

    @property
    def state(self):
        return State()
