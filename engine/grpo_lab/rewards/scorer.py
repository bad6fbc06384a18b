"""Scoring replies with the built-in layers and people's own functions, all under deadlines."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from grpo_lab.core.messages import Answer, Scores, as_text
from grpo_lab.process.sandbox import DeadlineError, Sandbox
from grpo_lab.rewards.form import Length
from grpo_lab.rewards.functions import RewardFile
from grpo_lab.rewards.json_match import write_json_answer
from grpo_lab.rewards.overlap import write_labels
from grpo_lab.rewards.registry import BUILT_IN, split_key
from grpo_lab.rewards.sample import BuiltIn, Sample, UnusableAnswer
from grpo_lab.rewards.tool_calls import Tools

REPLY_SECONDS = 5.0
REPLIES_PER_TIMEOUT = 64
ANSWERS_PER_CALL = 32

Question = tuple[Answer, Sequence[str]]  # an answer with its choices


def _why_unusable(layer: BuiltIn, question: Question) -> str | None:
    try:
        layer.check_answer(*question)
    except UnusableAnswer as error:
        return str(error)
    return None


class _BuiltIns:
    def __init__(self, layers: dict[str, BuiltIn]) -> None:
        self.layers = layers
        for layer in layers.values():
            layer.warm_up()

    def score(self, name: str, samples: Sequence[Sample], progress: dict[str, int]) -> list[float | None]:
        return self.layers[name].score_all(samples)

    def check(self, name: str, questions: Sequence[Question]) -> list[str | None]:
        return [_why_unusable(self.layers[name], question) for question in questions]


class Scorer:
    def __init__(self, keys: Sequence[str], options: Any, skips_unusable: bool) -> None:
        """`keys` are those of `[rewards]` that are scored here, and `options` is the `[layers]` table."""
        self.timeout, self.skips_unusable = options.timeout, skips_unusable
        self.progress = {"global_step": 0, "max_steps": 1}  # what `trainer_state` says
        files = {name: file for file, name in map(split_key, keys)}
        self.built_in = {name: getattr(options, name) for name in files if name in BUILT_IN and not files[name]}
        self.files = {file for file in files.values() if file}
        sandboxes = {file: Sandbox(Path(file).name, RewardFile, file) for file in self.files}
        shared = Sandbox("the built-in layers", _BuiltIns, self.built_in)
        self.sandboxes = {name: sandboxes[file] if file else shared for name, file in files.items()}

    @cached_property
    def needs_tokens(self) -> bool:
        counts_them = any(isinstance(layer, Length) and layer.unit == "tokens" for layer in self.built_in.values())
        return counts_them or any(b"completion_ids" in Path(file).read_bytes() for file in self.files)

    def score(self, samples: Sequence[Sample]) -> list[Scores]:
        by_layer = {name: self._score_layer(name, samples) for name in self.sandboxes}
        return [{name: scores[number] for name, scores in by_layer.items()} for number in range(len(samples))]

    def unusable_answers(self, answers: Sequence[Question]) -> list[tuple[int, str, str]]:
        """Of answers with their choices, those that a layer cannot score: each one's place, the layer and why."""
        names = [name for name, layer in self.built_in.items() if layer.needs_answer]
        if not names:
            return []
        places: dict[tuple[str, int], list[int]] = {}
        for place, (answer, choices) in enumerate(answers):
            places.setdefault((repr(answer), len(choices)), []).append(place)
        distinct = [answers[same[0]] for same in places.values()]
        unusable = []
        for name in names:
            for same, why in zip(places.values(), self._check(name, distinct), strict=True):
                if why:
                    unusable += [(place, name, why) for place in same]
        return sorted(unusable)

    def write_answer(self, answer: Answer, tools: Tools) -> str:
        """As a reply that the layers find right."""
        if "json_match" in self.built_in:
            return write_json_answer(answer, tools)
        if "set_match" in self.built_in:
            return write_labels(answer)
        return as_text(answer[0] if isinstance(answer, list) and answer else answer)

    def close(self) -> None:
        for sandbox in self.sandboxes.values():
            sandbox.close()

    def _check(self, name: str, questions: Sequence[Question]) -> list[str | None]:
        layer = self.built_in[name]
        reasons: list[str | None] = [None] * len(questions)
        slow = []
        for place, question in enumerate(questions):
            if layer.is_quick_to_check(question[0]):
                reasons[place] = _why_unusable(layer, question)
            else:
                slow.append(place)
        for start in range(0, len(slow), ANSWERS_PER_CALL):
            batch = slow[start : start + ANSWERS_PER_CALL]
            for place, why in zip(batch, self._check_in_sandbox(name, [questions[at] for at in batch]), strict=True):
                reasons[place] = why
        return reasons

    def _check_in_sandbox(self, name: str, questions: Sequence[Question]) -> list[str | None]:
        try:
            return self.sandboxes[name].call("check", name, questions, seconds=REPLY_SECONDS, what=f"Layer {name}")
        except DeadlineError:
            if len(questions) == 1:
                return [str(UnusableAnswer(questions[0][0], f"takes over {REPLY_SECONDS:g} s to read"))]
        return [self._check_in_sandbox(name, [question])[0] for question in questions]

    def _score_layer(self, name: str, samples: Sequence[Sample]) -> list[float | None]:
        if self.skips_unusable and name in self.built_in and self.built_in[name].needs_answer:
            samples = self._without_unusable_answers(name, samples)
        if name in self.built_in and self.built_in[name].reply_can_hang_it:
            return [self._score_one(name, sample) for sample in samples]
        try:
            return self._call(name, samples, self.timeout * math.ceil(len(samples) / REPLIES_PER_TIMEOUT))
        except DeadlineError as error:
            raise DeadlineError(f"{error} Look for an endless loop, or raise layers.timeout.") from None

    def _without_unusable_answers(self, name: str, samples: Sequence[Sample]) -> list[Sample]:
        questions = {repr(each.answer): (each.answer, each.choices) for each in samples if each.answer is not None}
        reasons = dict(zip(questions, self._check(name, list(questions.values())), strict=True))
        return [each._replace(answer=None) if reasons.get(repr(each.answer)) else each for each in samples]

    def _score_one(self, name: str, sample: Sample) -> float | None:
        try:
            return self._call(name, [sample], REPLY_SECONDS)[0]
        except DeadlineError as error:
            # A reply such as 9^9^9^9 is a wrong answer, and no reason to end a run.
            logging.getLogger(__name__).warning("%s It scores 0 for %r", error, sample.reply.text[:200])
            return 0.0

    def _call(self, name: str, samples: Sequence[Sample], seconds: float) -> list[float | None]:
        return self.sandboxes[name].call("score", name, samples, self.progress, seconds=seconds, what=f"Layer {name}")
