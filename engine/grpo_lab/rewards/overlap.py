"""Layers that give part credit for what a reply shares with the answer: its words, or its labels."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from unicodedata import category, normalize

from grpo_lab.core.messages import Answer, as_text
from grpo_lab.rewards.answers import accepted_answers, plain_text
from grpo_lab.rewards.extraction import final_answer, marked_answer
from grpo_lab.rewards.form import WORD
from grpo_lab.rewards.json_text import load_json
from grpo_lab.rewards.sample import BuiltIn, Sample, UnusableAnswer

ARTICLES = {"a", "an", "the"}
SEPARATORS = re.compile(r"[,;|\n、，；]")  # noqa: RUF001
NUMBER = re.compile(r"(?<![\w.-])(-?\d+(?:[.,:/]\d+)*)(?!\w)")


class TokenF1(BuiltIn):
    """The F1 of the reply's words against the answer's, as in SQuAD. A list is of accepted answers."""

    needs_answer = True

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        if not any(words_of(final_answer(as_text(each))) for each in accepted_answers(answer)):
            raise UnusableAnswer(answer, "has no words")

    def score(self, sample: Sample) -> float:
        assert sample.answer is not None
        given = Counter(words_of(marked_answer(sample.parsed.text)))
        wanted = [Counter(words_of(final_answer(as_text(each)))) for each in accepted_answers(sample.answer)]
        return max(_f1(given, each) for each in wanted)


class SetMatch(BuiltIn):
    """The F1 of the reply's labels against the answer's, in any order. Commas, semicolons, | or lines divide them."""

    needs_answer = True

    def check_answer(self, answer: Answer, choices: Sequence[str]) -> None:
        if isinstance(answer, dict):
            raise UnusableAnswer(answer, "is an object, and no list of labels")

    def score(self, sample: Sample) -> float:
        assert sample.answer is not None
        given = marked_answer(sample.parsed.text)
        if not given:  # an empty set is said as [] or none
            return 0.0
        return _f1(Counter(label_keys(given)), Counter(label_keys(sample.answer)))


def words_of(text: str) -> list[str]:
    """In lower case, without marks or English articles. A number keeps its sign and its point."""
    words = []
    for place, piece in enumerate(NUMBER.split(normalize("NFKC", text).casefold())):
        if place % 2:
            words.append(piece)
        else:
            words += WORD.findall("".join(" " if category(each)[0] == "P" else each for each in piece))
    return [word for word in words if word not in ARTICLES] or words


def labels_of(answer: Answer) -> list[str]:
    """Of a list, a JSON list, or text with separators."""
    if isinstance(answer, str):
        with suppress(ValueError):
            listed = load_json(answer)
            answer = listed if isinstance(listed, list) else answer
    cells = answer if isinstance(answer, list) else [answer]
    labels = [label.strip(" \t[]'\"") for cell in cells for label in SEPARATORS.split(as_text(cell))]
    return list(dict.fromkeys(filter(None, labels)))


def write_labels(answer: Answer) -> str:
    return ", ".join(labels_of(answer)) or "none"


def label_keys(answer: Answer) -> set[str]:
    keys = {plain_text(label.removeprefix("- ")).casefold() for label in labels_of(answer)}
    return set() if keys == {"none"} else keys


def _f1(given: Counter[str], wanted: Counter[str]) -> float:
    if not given and not wanted:
        return 1.0
    return 2 * (given & wanted).total() / (given.total() + wanted.total())
