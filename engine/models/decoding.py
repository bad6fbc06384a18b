"""How tokens are chosen. Imports no torch, so the web server can describe a request."""

from dataclasses import dataclass

from engine.config import Sampling


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def of(cls, sampling: Sampling, greedy: bool = False) -> "Decoding":
        temperature = 0.0 if greedy else sampling.temperature
        return cls(sampling.max_completion_length, temperature, sampling.top_p, sampling.top_k)
