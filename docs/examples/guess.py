"""Guess a number from 1 to 8 in three tries, told "higher" or "lower" after each."""

import re
from random import Random

from grpo_lab import Environment, Episode, Layer, Outcome

RULES = "I am thinking of a number from 1 to 8. Guess it. Reply with the number alone."


class Game(Episode):
    done = False

    def __init__(self, seed):
        self.secret = Random(seed).randint(1, 8)  # all randomness comes from the seed
        self.low, self.high, self.tries = 1, 8, 0
        self.messages = [{"role": "user", "content": RULES}]

    def observe(self):
        return list(self.messages)

    def step(self, reply):
        # A model can write anything, so a malformed reply gets a score and uses a try.
        text = reply.text.strip()
        guess = int(text) if re.fullmatch("[1-8]", text) else None
        self.tries += 1
        self.done = guess == self.secret or self.tries == 3
        hint = "That is not a number from 1 to 8."
        if guess and guess < self.secret:
            hint, self.low = "Higher.", max(self.low, guess + 1)
        elif guess and guess > self.secret:
            hint, self.high = "Lower.", min(self.high, guess - 1)
        self.messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": hint}]
        return Outcome({"found": float(guess == self.secret), "form": 0.0 if guess else -1.0}, guess and text)


class Guess(Environment):
    @property
    def layers(self):
        return {"found": Layer(1.0, "1 for the right number."), "form": Layer(0.2, "-1 for a malformed reply.")}

    def reset(self, seed):
        return Game(seed)

    # The rest is optional: baselines to compare with, and replies for a warm start.
    def scripted_policies(self):
        return {
            "random": lambda game, rng: str(rng.randint(1, 8)),
            "heuristic": lambda game, rng: self.demonstration(game),
        }

    def demonstration(self, game):
        return str((game.low + game.high) // 2)
