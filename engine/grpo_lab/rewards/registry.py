"""The built-in layers, which any task can use, and the `[layers]` table of their options."""

from typing import Any

from pydantic import create_model

from grpo_lab.core.settings import Settings, setting
from grpo_lab.rewards.answers import ExactMatch
from grpo_lab.rewards.form import JsonSchema, Length, Regex, Repetition, TagFormat
from grpo_lab.rewards.json_match import JsonMatch
from grpo_lab.rewards.maths import MathAnswer
from grpo_lab.rewards.multiple_choice import MultipleChoice
from grpo_lab.rewards.overlap import SetMatch, TokenF1
from grpo_lab.rewards.rubric import Rubric
from grpo_lab.rewards.sample import BuiltIn

BUILT_IN: dict[str, type[BuiltIn]] = {
    "exact_match": ExactMatch,
    "math_answer": MathAnswer,
    "multiple_choice": MultipleChoice,
    "set_match": SetMatch,
    "token_f1": TokenF1,
    "regex": Regex,
    "json_schema": JsonSchema,
    "json_match": JsonMatch,
    "tag_format": TagFormat,
    "length": Length,
    "repetition": Repetition,
    "rubric": Rubric,
}


class _Shared(Settings):
    timeout: float = setting(
        60.0, "Time limit (s)", "For one layer to score up to 64 replies; more get more time.", gt=0, le=86_400
    )
    skip_unusable_answers: bool = setting(
        False, "Skip unusable answers", "A layer gives no score where it cannot read the answer. Off refuses the run."
    )


_tables: dict[str, Any] = {name: (kind, kind()) for name, kind in BUILT_IN.items()}
LayerOptions: Any = create_model("LayerOptions", __base__=_Shared, **_tables)


def split_key(key: str) -> tuple[str | None, str]:
    """A key of `[rewards]` as its file, if it has one, and its layer's name: `my.py:brevity` is `brevity`."""
    file, _, name = key.rpartition(":")
    return file or None, name
