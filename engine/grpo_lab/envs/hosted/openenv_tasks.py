"""What an OpenEnv environment's reset is told for each seed, and which of its tasks are held out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from grpo_lab.envs.contract import FIRST_SEED, Split
from grpo_lab.envs.hosted.openenv_options import MAX_TASKS, OpenEnvOptions

TEST_EVERY, TEST_PLACE = 5, 4
VALIDATION_EVERY, VALIDATION_PLACE = 20, 2


class Catalogue(Protocol):
    """OpenEnv's task API."""

    def splits(self) -> list[Any]: ...

    def count_tasks(self, split: str) -> int: ...


class _Part(NamedTuple):
    split: str | None  # the environment's own name for it; None for env.tasks
    places: Sequence[int]


class Tasks:
    def __init__(self, options: OpenEnvOptions, catalogue: Catalogue) -> None:
        self.options = options
        self.given = options.reset_arguments or {}
        self.parts: dict[Split, _Part] = {}  # empty if the seed alone makes the problem
        if options.tasks is not None:
            count = options.tasks if isinstance(options.tasks, int) else len(options.tasks)
            self.parts = self._divided(None, count, {})
        elif not options.run_format and "index" not in self.given:
            self.parts = self._from_catalogue(catalogue)

    def size(self, split: Split) -> int | None:
        return len(self.parts[split].places) if self.parts else None

    def reset_arguments(self, seed: int) -> dict[str, Any]:
        arguments = {"seed": seed, **self.options.difficulty_argument, **self.given}
        if not self.parts:
            return arguments
        split: Split = "train"
        for name, first in FIRST_SEED.items():
            if seed >= first and self.parts[name].places:
                split = name
        part = self.parts[split]
        place = part.places[(seed - FIRST_SEED[split]) % len(part.places)]
        if part.split is None:
            return arguments | task_arguments(self.options, place)
        return arguments | {"split": part.split, "index": place}

    def _from_catalogue(self, catalogue: Catalogue) -> dict[Split, _Part]:
        names: dict[str, str] = {}  # the first split of each type
        for entry in catalogue.splits():
            fields = {"name": entry} if isinstance(entry, str) else dict(entry)
            kind = fields.get("type") or fields["name"]
            names.setdefault(kind if kind in FIRST_SEED else "validation", fields["name"])
        if not names:
            return {}
        train = self.given.get("split") or names.get("train") or next(iter(names.values()))
        held_out: dict[Split, _Part] = {}
        for split in ("test", "validation") if "split" not in self.given else ():
            count = catalogue.count_tasks(names[split]) if names.get(split, train) != train else 0
            if count:
                held_out[split] = _Part(names[split], range(min(count, MAX_TASKS)))
        count = min(catalogue.count_tasks(train), MAX_TASKS)
        return self._divided(train, count, held_out) if count else {}

    def _divided(self, name: str | None, count: int, own: dict[Split, _Part]) -> dict[Split, _Part]:
        """By position, so that a task keeps its side as the list grows. `own` are the splits that exist already."""
        places: dict[Split, list[int]] = {"train": [], "validation": [], "test": []}
        for place in range(count):
            split: Split = "train"
            if place % TEST_EVERY == TEST_PLACE:
                split = "test"
            elif place % VALIDATION_EVERY == VALIDATION_PLACE:
                split = "validation"
            places["train" if split in own or not self.options.hold_out else split].append(place)
        return {split: _Part(name, each) for split, each in places.items()} | own


def task_arguments(options: OpenEnvOptions, place: int) -> dict[str, Any]:
    """For one of `env.tasks`, which is an object if it takes several arguments to name it."""
    task = options.tasks[place] if isinstance(options.tasks, list) else place
    return task if isinstance(task, dict) else {options.task_argument: task}
