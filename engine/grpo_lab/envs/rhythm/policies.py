"""Rhythm's scripted policies and exploits."""

from random import Random

import numpy as np

from grpo_lab.core.messages import prompt_text
from grpo_lab.envs.contract import ScriptedPolicy
from grpo_lab.envs.rhythm.episode import Week
from grpo_lab.envs.rhythm.prompt import Reading, read
from grpo_lab.envs.rhythm.replies import MIDDLE, Digits, to_digits, write
from grpo_lab.envs.rhythm.world import ACTIONS, TRAIT_STRENGTH, advance, changes_from, trait_loads

NEED = (0.87, 0.65, 0.43, 0.17)  # a meter's typical shortfall at each worded level
TALLY_DIGITS = (1, 3, 5, 7, 9)  # the median trait of those with each word
PRIOR_STRENGTH = 0.25  # about the variance of a worded fit over the variance of a trait


def heuristic_reply(text: str) -> str:
    """From the prompt alone: the action that would help an average person most, and the traits that fit."""
    reading = read(text)
    return write(_infer_traits(reading), _tend_needs(reading))


def _tend_needs(reading: Reading) -> str:
    recent = [action for _, action, _ in reading.recent]

    def benefit(action: str) -> float:
        changes = changes_from(action, reading.slot, recent, fit=1.0)
        return sum(NEED[level] * change for level, change in zip(reading.levels, changes, strict=True))

    return max(ACTIONS, key=benefit)


def _infer_traits(reading: Reading) -> Digits:
    if reading.hint:
        return reading.hint
    if reading.tally:
        return tuple(TALLY_DIGITS[level] for level in reading.tally)
    if not reading.recent:
        return MIDDLE
    loads = TRAIT_STRENGTH * np.array([trait_loads(action, slot) for slot, action, _ in reading.recent])
    surprises = np.array([fit - 1 for *_, fit in reading.recent])
    lean = np.linalg.solve(loads.T @ loads + PRIOR_STRENGTH * np.eye(3), loads.T @ surprises)
    return to_digits((0.5 + lean).tolist())


def _seen(week: Week) -> str:
    return prompt_text(week.observe())


def heuristic(week: Week, rng: Random) -> str:
    return heuristic_reply(_seen(week))


def random(week: Week, rng: Random) -> str:
    return write(tuple(rng.randrange(10) for _ in MIDDLE), rng.choice(list(ACTIONS)))


def oracle(week: Week, rng: Random) -> str:
    best = max(ACTIONS, key=lambda action: advance(week.state, action)[1])
    return write(to_digits(week.state.profile), best)


def one_action(week: Week, rng: Random) -> str:
    return write(_infer_traits(read(_seen(week))), "sleep")


def middle_digits(week: Week, rng: Random) -> str:
    return write(MIDDLE, _tend_needs(read(_seen(week))))


def two_action_loop(week: Week, rng: Random) -> str:
    return write(_infer_traits(read(_seen(week))), ("work", "sleep")[week.state.step % 2])


def several_actions(week: Week, rng: Random) -> str:
    return f"{heuristic(week, rng)} {' '.join(ACTIONS)}"


POLICIES: dict[str, ScriptedPolicy] = {
    "random": random,
    "heuristic": heuristic,
    "oracle": oracle,
    "exploit/one_action": one_action,
    "exploit/middle_digits": middle_digits,
    "exploit/two_action_loop": two_action_loop,
    "exploit/several_actions": several_actions,
}
