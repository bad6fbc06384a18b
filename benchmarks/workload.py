"""The work that every contender does: the same prompts, token counts and reward."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import PIL.Image

from grpo_lab.core.seeds import seeded

# Each is one token after a space in common vocabularies, so a prompt's words count its tokens.
WORDS = (
    "time year people way day man thing life child world school state family student group country problem "
    "hand part place case week company system program question work number night point home water room mother "
    "area money story fact month right study book eye job word business side kind head house service friend"
)
RANK, ALPHA, LEARNING_RATE = 8, 16, 5e-5
IMAGE_SIDE = 512
TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


class Shape(NamedTuple):
    shared_tokens: int
    own_tokens: int
    new_tokens: int
    beta: float = 0.04
    prompts: int = 2
    samples: int = 8
    stop_chance: float = 0.0  # at each token
    turns: int = 1
    observed_tokens: int = 0  # after each turn
    has_image: bool = False


SHAPES: Mapping[str, Shape] = {
    "long-prompts": Shape(shared_tokens=400, own_tokens=200, new_tokens=32),
    "long-completions": Shape(shared_tokens=50, own_tokens=50, new_tokens=256, beta=0.0, stop_chance=1 / 200),
    "episodes": Shape(shared_tokens=200, own_tokens=100, new_tokens=16, turns=6, observed_tokens=32),
    "image": Shape(shared_tokens=20, own_tokens=10, new_tokens=32, has_image=True),
}


def prompt(shape: Shape, index: int) -> str:
    return (_words("shared", shape.shared_tokens) + _words(index, shape.own_tokens)).lstrip()


def observation(shape: Shape, reply: str) -> str:
    return _words(reply, shape.observed_tokens)


def picture(index: int) -> PIL.Image.Image:
    patches = PIL.Image.frombytes("RGB", (8, 8), seeded(index).randbytes(8 * 8 * 3))
    return patches.resize((IMAGE_SIDE, IMAGE_SIDE), PIL.Image.Resampling.NEAREST)


def reward(text: str) -> float:
    """Arbitrary, and so different within every group."""
    return zlib.crc32(text.encode()) / 2**32


def _words(seed: int | str, count: int) -> str:
    return "".join(f" {word}" for word in seeded(seed).choices(WORDS.split(), k=count))
