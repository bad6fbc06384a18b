"""How tokens are chosen. Imports no torch, so the web server can describe a request."""

from dataclasses import dataclass

from engine.config_sections import Sampling


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    by_task: tuple[tuple[str, "Decoding"], ...] = ()  # for tasks that have their own

    @classmethod
    def of(cls, sampling: Sampling, greedy: bool = False) -> "Decoding":
        temperature = 0.0 if greedy else sampling.temperature
        by_task = tuple((name, cls.of(sampling.for_task(name), greedy)) for name in sampling.by_task or {})
        return cls(sampling.max_completion_length, temperature, sampling.top_p, sampling.top_k, by_task)

    def for_task(self, name: str | None) -> "Decoding":
        return dict(self.by_task).get(name or "", self)
