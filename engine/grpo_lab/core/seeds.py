"""Randomness derived from names and numbers, never from call order, so replays and resumes are exact."""

from random import Random


def seeded(*parts: int | str) -> Random:
    return Random("/".join(map(str, parts)))


def derive_seed(*parts: int | str) -> int:
    return seeded(*parts).getrandbits(63)
