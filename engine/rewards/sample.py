"""What a reward layer is given, and the base of the built-in ones."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from engine.envs.contract import Answer, Prompt, Reply
from engine.settings import Settings


class Sample(NamedTuple):
    prompt: Prompt
    reply: Reply
    completion_ids: Sequence[int] = ()
    answer: Answer | None = None
    columns: Mapping[str, Any] = {}
    prompt_was_text: bool = False  # as the person gave it, before any chat template
    group: int = 0  # the same for replies to one problem
    choices: Sequence[str] = ()


class BuiltIn(Settings):
    """Its fields are its options, and its docstring is its help."""

    needs_answer: ClassVar[bool] = False  # and gives None for a row without one
    checks_form: ClassVar[bool] = False  # and gives 1 for a reply that has it
    reply_can_hang_it: ClassVar[bool] = False  # then each reply has its own deadline, and scores 0 past it

    def warm_up(self) -> None:
        """Slow imports, which must not count against a reply's deadline."""

    def score(self, sample: Sample) -> float | None:
        raise NotImplementedError

    def score_all(self, samples: Sequence[Sample]) -> list[float | None]:
        return [None if self.needs_answer and sample.answer is None else self.score(sample) for sample in samples]
