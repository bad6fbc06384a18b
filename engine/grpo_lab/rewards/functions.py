"""People's reward functions, called as TRL calls them. This runs in a sandbox."""

import asyncio
import inspect
import linecache
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, messages_of, prompt_text
from grpo_lab.process.sandbox import describe
from grpo_lab.process.user_code.modules import import_file, return_place
from grpo_lab.rewards.replies import ParsedReply
from grpo_lab.rewards.sample import Sample

MAX_SCORE = 1e30  # beyond it, sums and squares overflow


class _TextOrChat(str):
    """Text that also answers `[0]["content"]` and `[-1]["content"]`.

    A text prompt reaches the model as a chat, so functions written for either of TRL's formats must work.
    """

    message: Message

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.message[index]
        if index not in (0, -1):
            return super().__getitem__(index)
        return _text(super().__getitem__(index) if self else "", self.message)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def _text(text: str, message: Message) -> str:
    wrapped = _TextOrChat(text)
    wrapped.message = message
    return wrapped


class RewardFile:
    def __init__(self, file: str) -> None:
        self.module = import_file(Path(file))
        self.loop = asyncio.new_event_loop()  # one for all calls, as a function may keep a client bound to it

    def score(self, name: str, samples: Sequence[Sample], progress: dict[str, int]) -> list[float | None]:
        function = getattr(self.module, name, None)
        if not callable(function):
            raise InputError(f"{Path(str(self.module.__file__)).name} has no function {name}")
        try:
            scores = self._call(function, samples, progress)
        except Exception as error:
            hint = _missing_column(error, samples) or self._failing_sample(function, samples, progress, error)
            raise InputError(describe(error) + hint) from None
        try:
            return _checked_list(scores, samples)
        except InputError as error:
            place = return_place(function)
            raise InputError(f"{error} ({place})" if place else str(error)) from None

    def _call(self, function: Any, samples: Sequence[Sample], progress: dict[str, int]) -> Any:
        offered = _arguments(samples, progress)
        parameters = inspect.signature(function).parameters.values()
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            offered = {each.name: offered[each.name] for each in parameters if each.name in offered}
        result = function(**offered)
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _failing_sample(
        self, function: Any, samples: Sequence[Sample], progress: dict[str, int], error: Exception
    ) -> str:
        for number, sample in enumerate(samples):
            try:
                self._call(function, [sample], progress)
            except Exception as alone:
                if describe(alone) == describe(error):
                    return _which(number, samples)
        return ""


def _missing_column(error: Exception, samples: Sequence[Sample]) -> str:
    """If the function asked for a column that there is not, as an argument or from its **kwargs."""
    missing = re.search(r"missing \d+ required [\w-]+ arguments?: '(\w+)'", str(error))
    if isinstance(error, TypeError) and missing:
        wanted = missing[1]
    elif isinstance(error, KeyError) and error.args and _is_kwargs_lookup(error):
        wanted = str(error.args[0])
    else:
        return ""
    columns = list(dict.fromkeys(name for sample in samples for name in sample.columns))
    if wanted in columns:
        return ""
    offered = ", ".join(dict.fromkeys([*columns, "answer", "prompts", "completions"]))
    return f". There is no column {wanted!r}. A function can take: {offered}."


def _is_kwargs_lookup(error: KeyError) -> bool:
    """Does the line that failed index its function's own **kwargs?"""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    keywords = inspect.getargvalues(frame).keywords
    return keywords is not None and f"{keywords}[" in linecache.getline(frame.f_code.co_filename, line)


def _arguments(samples: Sequence[Sample], progress: dict[str, int]) -> dict[str, Any]:
    names = dict.fromkeys(name for sample in samples for name in sample.columns)
    columns = {name: [_as_stored(sample.columns.get(name)) for sample in samples] for name in names}
    prompts, completions = zip(*map(_exchange, samples), strict=True)
    return {
        "answer": [sample.answer for sample in samples],
        **columns,
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": [list(sample.completion_ids) for sample in samples],
        "group_ids": [sample.group for sample in samples],
        "trainer_state": SimpleNamespace(**progress),
        "log_metric": lambda name, value: print(f"{name}: {value}"),
        "log_extra": lambda column, values: print(f"{column}: {values}"),
    }


def _as_stored(cell: Any) -> Any:
    """TRL gives a class label as its number."""
    if isinstance(cell, list) and cell and hasattr(cell[0], "number"):
        return [_as_stored(each) for each in cell]
    return getattr(cell, "number", cell) if isinstance(cell, str) else cell


def _exchange(sample: Sample) -> tuple[Any, Any]:
    messages = messages_of(sample.prompt)
    reply = _message(sample.parsed)
    if sample.prompt_was_text or isinstance(sample.prompt, str):
        users = [message for message in messages if message["role"] == "user"]
        question = prompt_text(users[-1:] or messages[-1:])
        return _text(question, {"role": "user", "content": question}), _text(reply["content"], reply)
    return messages, [reply]


def _message(reply: ParsedReply) -> Message:
    """`content` keeps the thinking and the calls' markup, as functions that check a format look for them there."""
    message: Message = {"role": "assistant", "content": reply.whole}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if reply.calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in reply.calls]
    return message


def _checked_list(scores: Any, samples: Sequence[Sample]) -> list[float | None]:
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, list | tuple) or len(scores) != len(samples):
        got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:100]
        raise InputError(f"it returned {got} for {len(samples)} completions, and must return a list with one each")
    return [_checked(score, number, samples) for number, score in enumerate(scores)]


def _checked(score: Any, number: int, samples: Sequence[Sample]) -> float | None:
    score = score.tolist() if hasattr(score, "tolist") else score
    if score is None:
        return None
    if not isinstance(score, int | float) or not abs(score) <= MAX_SCORE:
        raise InputError(f"it returned {repr(score)[:100]}, not a finite number or None{_which(number, samples)}")
    return float(score)


def _which(number: int, samples: Sequence[Sample]) -> str:
    return f", on sample {number + 1} of {len(samples)}: {samples[number].reply.text[:200]!r}"
