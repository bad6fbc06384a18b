"""Does an environment keep the contract? Each failure says what to fix."""

from collections.abc import Callable
from contextlib import closing
from random import Random
from typing import Any, NamedTuple

from engine.envs.contract import Environment, Episode, Outcome, Reply, ToolChat, check_scores
from engine.errors import InputError
from engine.sandbox import describe

SEEDS = 4
MAX_STEPS = 200
ODD_REPLIES = ("", "no idea", "7", '{"a": [1e999, NaN]}', "-" + "9" * 5000, "<b>\n²")
Trace = list[tuple[Any, Reply, Outcome]]


class Report(NamedTuple):
    problems: list[str]
    notes: list[str]
    repeatable: bool
    max_live: int | None
    turns: int


def check(env: Environment) -> Report:
    traces: list[Trace] = []
    problems, repeatable = [], True
    try:
        _check_splits(env)
        for index in range(SEEDS):
            seed = env.problem("train", index % env.train_size).seed
            for policy in [_odd_replies(index), *list(env.scripted_policies().values())[:3]]:
                traces.append(_play(env, seed, policy))
                repeatable = repeatable and traces[-1] == _replay(env, seed, traces[-1])
    except InputError as error:
        problems.append(str(error))
    if not repeatable and not env.may_ignore_seeds:
        problems.append(
            "The same seed and replies gave different prompts or scores. Draw all randomness from "
            "random.Random(seed), and keep state in the episode, not in the environment or a global."
        )
    turns = max(map(len, traces), default=1)
    notes = [f"Conformance check passed: {len(traces)} episodes of up to {turns} steps."]
    if not repeatable:
        notes.append(
            "It ignores seeds, so comparisons are unpaired and a group's rollouts meet different worlds. "
            "To fix that, have its reset take `seed` and draw all randomness from it."
        )
    if env.max_live:
        notes.append(f"It runs {env.max_live} at a time, as its server allows.")
    return Report(problems, notes, repeatable, env.max_live, turns)


def _check_splits(env: Environment) -> None:
    train = {env.problem("train", index).seed for index in range(min(200, env.train_size))}
    for split in ("validation", "test"):
        if any(env.problem(split, index).seed in train for index in range(min(50, env.held_out_size(split) or 50))):
            raise InputError(f"problem() gives the same seed for train and {split}. Keep their seeds apart.")


def _odd_replies(offset: int) -> Callable[[Episode, Random], str]:
    turns = iter(range(offset * 2, offset * 2 + MAX_STEPS + 1))
    return lambda *_: ODD_REPLIES[next(turns) % len(ODD_REPLIES)]


def _play(env: Environment, seed: int, policy: Callable[[Any, Random], str]) -> Trace:
    trace: Trace = []
    rng = Random(seed)
    with closing(env.reset(seed)) as episode:
        if episode.done:
            raise InputError(f"The episode of seed {seed} is done before its first step.")
        while not episode.done:
            if len(trace) == MAX_STEPS:
                raise InputError(
                    f"An episode was not done after {MAX_STEPS} steps. Count steps and set done at a limit, "
                    "also when replies are malformed."
                )
            trace.append(_step(env, episode, Reply(policy(episode, rng))))
    return trace


def _replay(env: Environment, seed: int, trace: Trace) -> Trace:
    """Beside a second episode where that is possible, which shows up state that episodes share."""
    with closing(env.reset(seed)) as episode:
        if env.max_live is None:
            with closing(env.reset(seed + 1)) as other:
                _step(env, other, trace[0][1])
        return [_step(env, episode, reply) for _, reply, _ in trace if not episode.done]


def _step(env: Environment, episode: Episode, reply: Reply) -> tuple[Any, Reply, Outcome]:
    prompt = episode.observe()
    messages = prompt.messages if isinstance(prompt, ToolChat) else prompt
    is_chat = isinstance(messages, list) and all(
        isinstance(m, dict) and {"role", "content"} <= m.keys() for m in messages
    )
    if not prompt or not (is_chat or isinstance(prompt, str)):
        raise InputError('observe() must return text, or messages like [{"role": "user", "content": "…"}].')
    seen = repr(prompt)  # before the step, which may add to the same list
    try:
        outcome = episode.step(reply)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"step() raised {describe(error)[:300]} on the reply {reply.text[:30]!r}. "
            "A model can write anything: give a malformed reply a low score instead."
        ) from None
    if not isinstance(outcome, Outcome):
        raise InputError("step() must return Outcome({layer: score}, the parsed action or None).")
    check_scores(env.layers, outcome.layers, reply)
    if outcome.action is None and env.layers and all(score is None for score in outcome.layers.values()):
        raise InputError(f"step() gave no score for the malformed reply {reply.text[:30]!r}. Give it a low one.")
    return seen, reply, outcome
