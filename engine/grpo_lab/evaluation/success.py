"""Which layer means "solved": one that pays the oracle in full, and does not pay a right reply to another problem."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from grpo_lab.evaluation.constants import Script
from grpo_lab.evaluation.trials import Case, Trial
from grpo_lab.rewards.extraction import final_answer
from grpo_lab.rewards.registry import BUILT_IN
from grpo_lab.rollouts.task import Task

ORACLE_SHARE = 0.95  # a few rows of real data are faulty
WRONG_SHARE = 0.25  # another problem's reply is sometimes right by chance


def success_layer(
    task: Task,
    cases: Sequence[Case],
    trials: Iterable[Trial],
    oracle: Trial | None,
    play: Callable[[Sequence[Script]], Trial],
) -> str | None:
    """`play` tries a script on each problem. None if no layer is shown to tell right from wrong."""
    names = sorted((name for name, weight in task.weights.items() if weight >= 0), key=lambda name: -task.weights[name])
    checks = [name for name in names if name in task.scorer.built_in and BUILT_IN[name].needs_answer]
    if oracle is None:
        return checks[0] if checks else None
    trials = [*trials, oracle]
    maxed = [name for name in names if oracle.pass_at(name).get(1, 0) >= ORACLE_SHARE and _is_at_most_1(name, trials)]
    for name in maxed:
        if name in checks:
            return name
    own_layers = [name for name in maxed if name not in task.scorer.built_in]
    scripts = _other_problems_replies(oracle, cases)
    if not (own_layers and scripts):
        return None
    wrong = play(scripts)
    for name in own_layers:
        applies = [place for place, score in enumerate(oracle.layers[name]) if score is not None]
        if fmean((wrong.layers[name][place] or 0) >= 1 for place in applies) <= WRONG_SHARE:
            return name
    return None


def _is_at_most_1(name: str, trials: Iterable[Trial]) -> bool:
    attempts = (attempt for trial in trials for samples in trial.attempts for attempt in samples)
    return all((attempt.layers[name] or 0) <= 1 for attempt in attempts)


def _other_problems_replies(oracle: Trial, cases: Sequence[Case]) -> list[Script]:
    """For each problem, the oracle's replies to an earlier one with another answer. Empty if all have the same."""
    scripts = [tuple(samples[0].replies) for samples in oracle.attempts]
    answers = [
        final_answer(case.answer) if case.answer else script for case, script in zip(cases, scripts, strict=True)
    ]
    others = [place for place, answer in enumerate(answers) if answer != answers[0]]
    if not others:
        return []
    other, moved = others[-1], []
    for place, answer in enumerate(answers):
        if place and answers[place - 1] != answer:
            other = place - 1
        moved.append(scripts[other])
    return moved
