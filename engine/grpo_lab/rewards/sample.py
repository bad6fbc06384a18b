"""What a reward layer is given, and the base of the built-in ones."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Answer, Prompt, Reply, as_text
from grpo_lab.core.settings import Settings
from grpo_lab.rewards.replies import ParsedReply, parse_reply
from grpo_lab.rewards.tool_calls import Tools


class Sample(NamedTuple):
    prompt: Prompt
    reply: Reply
    completion_ids: Sequence[int] = ()
    answer: Answer | None = None
    columns: Mapping[str, Any] = {}
    prompt_was_text: bool = False  # as the person gave it, before any chat template
    group: int = 0  # the same for replies to one problem
    choices: Sequence[str] = ()
    tools: Tools = ()
    parsed_reply: ParsedReply | None = None  # the collector parses each reply once, for all layers

    @property
    def parsed(self) -> ParsedReply:
        return self.parsed_reply or parse_reply(self.reply.text, self.tools)


class UnusableAnswer(InputError):
    def __init__(self, answer: Any, why: str) -> None:
        super().__init__(f"the answer {as_text(answer)[:200]!r} {why}")


class BuiltIn(Settings):
    """Its fields are its options, and its docstring is its help."""

    needs_answer: ClassVar[bool] = False  # and gives None for a row without one
    checks_form: ClassVar[bool] = False  # and gives 1 for a reply that has it
    reply_can_hang_it: ClassVar[bool] = False  # then each reply has its own deadline, and scores 0 past it

    def warm_up(self) -> None:
        """Slow imports, which must not count against a reply's deadline."""

    def check_options(self) -> None:
        """Raises ConfigError if no reply could earn its credit. For new runs only, as stored ones must still open."""

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        """Raises UnusableAnswer if no reply could be scored against it."""

    def is_quick_to_check(self, answer: Answer) -> bool:
        """False if `check_answer` needs a sandbox and a deadline for this one."""
        return True

    def score(self, sample: Sample) -> float | None:
        raise NotImplementedError

    def score_all(self, samples: Sequence[Sample]) -> list[float | None]:
        return [None if self.needs_answer and sample.answer is None else self.score(sample) for sample in samples]
