"""The work that every contender does: the same model, prompts, token counts and reward."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from engine.seeds import seeded

# Each is one token after a space in common vocabularies, so a prompt's words count its tokens.
WORDS = (
    "time year people way day man thing life child world school state family student group country problem "
    "hand part place case week company system program question work number night point home water room mother "
    "area money story fact month right study book eye job word business side kind head house service friend"
)
RANK, ALPHA, LEARNING_RATE = 8, 16, 5e-5


class Shape(NamedTuple):
    shared_tokens: int
    own_tokens: int
    new_tokens: int
    beta: float
    prompts: int = 2
    samples: int = 8


SHAPES: Mapping[str, Shape] = {
    "long-prompts": Shape(shared_tokens=400, own_tokens=200, new_tokens=32, beta=0.04),
    "long-completions": Shape(shared_tokens=50, own_tokens=50, new_tokens=256, beta=0.0),
    "gpu-long-prompts": Shape(shared_tokens=400, own_tokens=200, new_tokens=32, beta=0.04, prompts=8),
    "gpu-long-completions": Shape(shared_tokens=50, own_tokens=50, new_tokens=256, beta=0.0, prompts=8),
}


def prompt(shape: Shape, index: int) -> str:
    words = WORDS.split()
    return " ".join(
        seeded("shared").choices(words, k=shape.shared_tokens) + seeded(index).choices(words, k=shape.own_tokens)
    )


def reward(text: str) -> float:
    """Arbitrary, and so different within every group."""
    return zlib.crc32(text.encode()) / 2**32


def save_model_that_never_stops(name: str, folder: str) -> None:
    """A copy whose end token is its least likely one, so that every completion runs to the limit."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    logits = model(**tokenizer(WORDS, return_tensors="pt")).logits[0, :, : len(tokenizer)]
    unlikely = int(logits.log_softmax(dim=1).max(dim=0).values.argmin())
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(unlikely)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(Path(folder))
    tokenizer.save_pretrained(Path(folder))
