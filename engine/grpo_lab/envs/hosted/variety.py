"""Do an environment's problems differ, and are the held-out ones new?

Two problems are the same if they open alike, hold the same state, and answer the same replies alike.
"""

import inspect
import pickle
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache
from random import Random
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.envs.contract import Environment, Problem, Split
from grpo_lab.envs.registered import replay

TRAINING_PROBLEMS = 2000
TRAINING_PROBLEMS_ON_A_SERVER = 50
HELD_OUT_PROBLEMS = 20
PAIRS = 16  # a hidden coin falls alike in all of them once in 65,536
REFUSED_SHARE = 0.5
WITHOUT_EVALUATION = "To train on it anyway, with no evaluation, set env.hold_out = false."


def compare_problems(
    env: Environment, probe: Callable[[int], Any], repeatable: bool, seconds: float, on_a_server: bool
) -> list[str]:
    """Returns notes, or raises what to fix. `probe` plays a seed's episode in fixed ways."""

    @cache
    def content(problem: Problem) -> Any:
        first, second = _state(env, problem), _state(env, problem)
        lasting = {name: value for name, value in first.items() if second.get(name) == value}  # not an id or a time
        return lasting, probe(problem.seed)

    def are_alike(pairs: list[tuple[Problem, Problem]]) -> bool:
        return all(content(first) == content(second) for first, second in pairs[:PAIRS])

    training = _openings(env, "train", TRAINING_PROBLEMS_ON_A_SERVER if on_a_server else TRAINING_PROBLEMS, seconds)
    test = _openings(env, "test", HELD_OUT_PROBLEMS, seconds)
    for name, openings in (("training", training), ("test", test)):
        problems = list(openings)
        open_alike = len(problems) > 1 and len(set(openings.values())) == 1
        if open_alike and are_alike([(problems[0], other) for other in problems[1:]]):
            raise InputError(
                f"Every seed gives the same {name} problem. Have reset draw its problem from the seed; for "
                f"OpenEnv, see env.reset_arguments and env.tasks. {WITHOUT_EVALUATION}"
            )

    notes = []
    by_opening = {opening: problem for problem, opening in training.items()}
    validation = _openings(env, "validation", HELD_OUT_PROBLEMS, seconds)
    for name, openings in (("test", test), ("validation", validation)):
        twins = [(problem, by_opening[opening]) for problem, opening in openings.items() if opening in by_opening]
        if not twins or (repeatable and not are_alike(twins)):  # then an opening does not tell which problem it is
            continue
        found = f"{len(twins)} of the first {len(openings)} {name} problems"
        if repeatable and len(twins) >= REFUSED_SHARE * len(openings):
            raise InputError(
                f"{found} are training problems too. Keep some apart for each split, with problem() and "
                f"held_out_size(), or for OpenEnv with env.tasks. {WITHOUT_EVALUATION}"
            )
        notes.append(f"{found} open as a training problem does, which may flatter the result.")
    return notes


def attributes_in_use(thing: Any, seed: int | None) -> dict[str, Any]:
    """Without a seed or a generator that nothing reads once the episode has begun, which makes no problem differ."""
    attributes = dict(getattr(thing, "__dict__", {}))
    for kind in type(thing).__mro__:
        attributes |= {name: getattr(thing, name, None) for name in getattr(kind, "__slots__", ())}
    used = _names_used_later(type(thing))
    return {
        name: value
        for name, value in attributes.items()
        if not isinstance(value, Environment) and (name in used or not _is_randomness(value, seed))
    }


def _is_randomness(value: Any, seed: int | None) -> bool:
    is_generator = isinstance(value, Random) or type(value).__module__.startswith("numpy.random")
    return is_generator or (type(value) is int and value == seed)


def _names_used_later(kind: type) -> set[str]:
    names: set[str] = set()
    for name, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and name not in ("__init__", "__repr__", "__eq__", "reset", "reset_async"):
            names.update(function.__code__.co_names)
    return names


def _openings(env: Environment, split: Split, most: int, seconds: float) -> dict[Problem, str]:
    size = env.train_size if split == "train" else env.held_out_size(split)
    deadline, openings = time.monotonic() + seconds, {}
    for index in range(most if size is None else min(most, size)):
        problem = env.problem(split, index)
        with closing(replay(env, problem)) as episode:
            openings[problem] = "" if episode.done else repr((episode.observe(), episode.answer))
        if time.monotonic() > deadline and len(openings) > PAIRS:
            break
    return openings


def _state(env: Environment, problem: Problem) -> dict[str, Any]:
    with closing(replay(env, problem)) as episode:
        state = episode.hidden_state() if hasattr(episode, "hidden_state") else attributes_in_use(episode, problem.seed)
        return {name: _frozen(value) for name, value in state.items()}


def _frozen(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # as a connection, which says nothing of the problem
        return None
