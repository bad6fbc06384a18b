"""Spending samples on the prompts that can still teach.

A group teaches only if its rewards differ. So a prompt whose last group did is soon asked again, and one whose groups
keep being all right or all wrong is asked less and less. For a weak model that puts the easier problems first.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from grpo_lab.core.files import append_record, read_records, rewind_log
from grpo_lab.core.seeds import derive_seed, seeded
from grpo_lab.training.curriculum import place_in_epochs

REPEAT_SHARE = 0.5  # of a step's prompts, at most
MOST_REPEATS = 3  # in a row, or a few prompts with noisy rewards would be learnt by heart
LEAST_CHANCE = 0.1  # a prompt that is too hard today may not be later


class PromptChooser:
    def __init__(self, log: Path, seed: int, step: int) -> None:
        """Takes up from the log after `step` steps."""
        self.log, self.seed = log, seed
        self._forget(None)
        rewind_log(log, step)
        for record, _ in read_records(log):
            self._learn(record["difficulty"], record["drawn"], record["prompts"], record["taught"])

    def choose(self, difficulty: str | None, size: int, count: int) -> list[int]:
        """Places among `size` training problems."""
        if difficulty != self._difficulty:
            self._forget(difficulty)
        chosen = list(self._teaching)[: int(count * REPEAT_SHARE)]
        while len(chosen) < count:
            index = place_in_epochs(size, self.seed, "grpo", self._drawn)
            chance = max(LEAST_CHANCE, 0.5 ** self._idle[index])
            if seeded(derive_seed(self.seed, "ask again", self._drawn)).random() < chance:
                chosen.append(index)
            self._drawn += 1
        return chosen

    def record(self, step: int, prompts: Sequence[int], taught: Sequence[bool]) -> None:
        record = {"difficulty": self._difficulty, "drawn": self._drawn, "prompts": prompts, "taught": taught}
        append_record(self.log, {"step": step, **record})
        self._learn(self._difficulty, self._drawn, prompts, taught)

    def _learn(self, difficulty: str | None, drawn: int, prompts: Sequence[int], taught: Sequence[bool]) -> None:
        if difficulty != self._difficulty:
            self._forget(difficulty)
        self._drawn = drawn
        for index, has_taught in zip(prompts, taught, strict=True):
            repeats = self._teaching.pop(index, -1) + 1
            self._idle[index] = 0 if has_taught else self._idle[index] + 1
            if has_taught and repeats < MOST_REPEATS:
                self._teaching[index] = repeats

    def _forget(self, difficulty: str | None) -> None:
        """Another difficulty has other problems."""
        self._difficulty, self._drawn = difficulty, 0
        self._teaching: dict[int, int] = {}  # with their repeats so far, the longest waiting first
        self._idle: Counter[int] = Counter()  # groups in a row without signal
