"""One question about one or more images."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from grpo_lab.core.messages import Prompt, Reply
from grpo_lab.envs.contract import Episode, Outcome
from grpo_lab.envs.fs_grpo import formats
from grpo_lab.envs.fs_grpo.pictures import COLOURS
from grpo_lab.envs.play import Control, Move

OPTIONS = ["yes", "no", *COLOURS, *map(str, range(25))]


@dataclass
class ImageQuestion(Episode):
    prompt: Prompt
    answer: str | None
    columns: Mapping[str, Any] | None
    demonstration: str | None = None
    answered: bool = False

    @property
    def done(self) -> bool:
        return self.answered

    def observe(self) -> Prompt:
        return self.prompt

    def step(self, reply: Reply) -> Outcome:
        self.answered, parsed = True, formats.parse(reply)
        right = parsed is not None and formats.is_right(parsed.answer, self.answer or "")
        facts = {"format": parsed.format if parsed else "invalid", "right": right, "tokens": reply.token_count}
        layers: dict[str, float | None] = {"answer": formats.answer_score(parsed, right, reply.token_count)}
        return Outcome(layers, parsed and f"{parsed.answer[:80]} ({parsed.format})", facts)

    def picture(self, reveal: bool) -> str:
        return f"<p>Answer: {escape(self.answer or '')}</p>" if reveal else ""

    def moves(self) -> list[Move]:
        # The placeholders must not be the tags themselves.
        choices = {"perception": ["I looked."], "reasoning": ["I thought."], "answer": OPTIONS}
        moves = []
        for name, kind in formats.FORMATS.items():
            reply = formats.write(name, **{tag: f"<your {tag}>" for tag in kind.tags})
            moves.append(Move(name, reply, [Control(f"your {tag}", choices[tag]) for tag in kind.tags]))
        return moves
