"""How tokens are chosen. Imports no torch, so the web server can describe a request."""

from dataclasses import dataclass

from engine.config_sections import Sampling


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_strings: tuple[str, ...] = ()
    by_task: tuple[tuple[str, "Decoding"], ...] = ()  # for tasks that have their own

    @classmethod
    def of(cls, sampling: Sampling, greedy: bool = False) -> "Decoding":
        by_task = tuple((name, cls.of(sampling.for_task(name), greedy)) for name in sampling.by_task or {})
        return cls(
            max_new_tokens=sampling.max_completion_length,
            temperature=0.0 if greedy else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            stop_strings=tuple(sampling.stop_strings or ()),
            by_task=by_task,
        )

    def for_task(self, name: str | None) -> "Decoding":
        return dict(self.by_task).get(name or "", self)
