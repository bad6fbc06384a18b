"""Does an environment keep the contract? Each failure says what to fix."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from random import Random
from typing import Any, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply, Scores, ToolChat
from grpo_lab.envs.contract import Environment, Episode, Outcome
from grpo_lab.envs.hosted.variety import compare_problems
from grpo_lab.envs.registered import replay
from grpo_lab.envs.scores import check_scores
from grpo_lab.process.sandbox import describe

SEEDS = 4
ANSWER_SEEDS = 50
MAX_STEPS = 200
ODD_REPLIES = ("", "no idea", "7", '{"a": [1e999, NaN]}', "-" + "9" * 5000, "<b>\n²")
Step = tuple[str, Reply, Scores, str | None]  # the prompt, the reply, its scores and its action
Trace = list[Step]


class Report(NamedTuple):
    problems: list[str]
    notes: list[str]
    repeatable: bool
    max_live: int | None
    turns: int


def check(
    env: Environment, compares_problems: bool, seconds: float, max_live: int | None, may_ignore_seeds: bool
) -> Report:
    """`seconds` is how long it may look through the training problems."""
    traces: list[Trace] = []
    problems, remarks, repeatable = [], [], True
    try:
        _check_splits(env)
        for index in range(SEEDS):
            seed = env.problem("train", index % env.train_size).seed
            for policy in [_odd_replies(index), *list(env.scripted_policies().values())[:3]]:
                traces.append(_play(env, seed, policy, Random(seed)))
                repeatable = repeatable and traces[-1] == _play_again(env, seed, traces[-1], max_live)
        if compares_problems and (repeatable or may_ignore_seeds):
            remarks = compare_problems(env, partial(_probes, env), repeatable, seconds, on_a_server=bool(max_live))
    except InputError as error:
        problems.append(str(error))
    if not repeatable and not may_ignore_seeds:
        problems.append(
            "The same seed and replies gave different prompts or scores. Draw all randomness from "
            "random.Random(seed), and keep state in the episode, not in the environment or a global."
        )
    turns = max(map(len, traces), default=1)
    notes = [f"Conformance check passed: {len(traces)} episodes of up to {turns} steps.", *remarks]
    if not repeatable:
        notes.append(
            "It ignores seeds, so comparisons are unpaired and a group's rollouts meet different worlds. "
            "To fix that, have its reset take `seed` and draw all randomness from it."
        )
    if max_live:
        notes.append(f"It runs {max_live} at a time, as its server allows.")
    return Report(problems, notes, repeatable, max_live, turns)


def has_answers(env: Environment) -> bool:
    """True too if the environment fails, which the check explains better."""
    with suppress(Exception):
        for index in range(min(ANSWER_SEEDS, env.train_size)):
            with closing(replay(env, env.problem("train", index))) as episode:
                for text in ODD_REPLIES if index < SEEDS else ():  # a later turn may have one
                    if episode.answer is None and not episode.done:
                        episode.step(Reply(text))
                if episode.answer is not None:
                    return True
        return False
    return True


def _probes(env: Environment, seed: int) -> list[Trace]:
    """Plays with the same randomness for every seed, so that only the problem can make them differ."""
    policies = [_odd_replies(1), *list(env.scripted_policies().values())[:3]]
    return [_play(env, seed, policy, Random(0)) for policy in policies]


def _check_splits(env: Environment) -> None:
    train = {env.problem("train", index).seed for index in range(min(200, env.train_size))}
    for split in ("validation", "test"):
        size = env.held_out_size(split)
        if any(env.problem(split, index).seed in train for index in range(50 if size is None else min(50, size))):
            raise InputError(f"problem() gives the same seed for train and {split}. Keep their seeds apart.")


def _odd_replies(offset: int) -> Callable[[Episode, Random], str]:
    turns = iter(range(offset * 2, offset * 2 + MAX_STEPS + 1))
    return lambda *_: ODD_REPLIES[next(turns) % len(ODD_REPLIES)]


def _play(env: Environment, seed: int, policy: Callable[[Any, Random], str], rng: Random) -> Trace:
    trace: Trace = []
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


def _play_again(env: Environment, seed: int, trace: Trace, max_live: int | None) -> Trace:
    """Beside a second episode where that is possible, which shows up state that episodes share."""
    with closing(env.reset(seed)) as episode:
        if max_live is None:
            with closing(env.reset(seed + 1)) as other:
                _step(env, other, trace[0][1])
        return [_step(env, episode, reply) for _, reply, *_ in trace if not episode.done]


def _step(env: Environment, episode: Episode, reply: Reply) -> Step:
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
    return seen, reply, dict(outcome.layers), outcome.action
