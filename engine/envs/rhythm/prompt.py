"""What a Rhythm policy sees, and how to read it back. States are in words, which small models learn from."""

import re
from bisect import bisect
from typing import NamedTuple

from engine.envs.rhythm.replies import Digits, to_digits
from engine.envs.rhythm.world import ACTIONS, DAYS, METERS, REPEAT_WINDOW, SLOTS, Moment, State

LEVEL_EDGES = (0.25, 0.45, 0.7)
LEVEL_WORDS = (
    ("exhausted", "tired", "rested", "energetic"),
    ("lost", "distracted", "attentive", "sharp"),
    ("failing", "behind", "steady", "ahead"),
    ("panicked", "tense", "relaxed", "serene"),
    ("isolated", "lonely", "included", "loved"),
)
FIT_EDGES = (0.65, 0.9, 1.1, 1.35)
FIT_WORDS = {"awful": 0.5, "poor": 0.78, "usual": 1.0, "good": 1.22, "great": 1.5}  # and the typical fit

TASK = (
    "Plan one person's week. Reply with three digits from 0 to 9 (how sociable, how much a morning person "
    f"and how driven they are), then one action: {', '.join(ACTIONS)}. Example: 275 study"
)
RULEBOOK = "\n".join(
    [
        f"The meters are {', '.join(METERS)}, each from 0 to 100. All of them fall a little in every slot, "
        "and the lowest matters most. For an average person, an action changes them by:",
        *(
            f"- {name}: "
            + ", ".join(f"{meter} {points:+}" for meter, points in zip(METERS, action.points, strict=True) if points)
            for name, action in ACTIONS.items()
        ),
        f"An action gains less if it was among the last {REPEAT_WINDOW}. Sociable people gain more from family "
        "and friends, and less from hobby, meditate and screen. Driven people gain more from work, study and "
        "chores. Morning people gain more in the morning and less in the evening and at night; for sleep it "
        "is the other way round. Each recent action says how its gains compared with an average person's: "
        "that is your evidence for the digits.",
    ]
)


class Reading(NamedTuple):
    """What the words of a prompt say."""

    slot: int
    levels: list[int]  # 0 (neediest) to 3, for each meter
    recent: list[tuple[int, str, float]]  # slot, action and typical fit, oldest first
    hint: Digits | None


def render(state: State, *, detailed: bool, recent_actions: int, hint: bool) -> str:
    recent = [_describe(moment, detailed) for moment in state.past[-recent_actions:]]
    feelings = [
        words[bisect(LEVEL_EDGES, value)] + (f" ({meter} {value * 100:.0f})" if detailed else "")
        for meter, words, value in zip(METERS, LEVEL_WORDS, state.meters, strict=True)
    ]
    day, slot = divmod(state.step, len(SLOTS))
    lines = [
        TASK,
        RULEBOOK if detailed else "",
        f"Lately: {', '.join(recent) or 'nothing'}",
        f"Person: {''.join(map(str, to_digits(state.profile)))}" if hint else "",
        f"Event: {state.event}" if state.event else "",
        f"{DAYS[day]} {SLOTS[slot]}: {' '.join(feelings)}",
    ]
    return "\n".join(filter(None, lines))


def _describe(moment: Moment, detailed: bool) -> str:
    slot = SLOTS[moment.step % len(SLOTS)]
    if moment.action is None:
        return f"{slot} idle"
    word = list(FIT_WORDS)[bisect(FIT_EDGES, moment.fit)]
    return f"{slot} {moment.action} {word}" + (f" ({moment.fit - 1:+.0%})" if detailed else "")


_MOMENT = re.compile(rf"({'|'.join(SLOTS)}) (\w+) ({'|'.join(FIT_WORDS)})")


def read(text: str) -> Reading:
    _, _, situation = text.partition("\nLately: ")
    lately, *_, now = situation.split("\n")
    words = re.findall(r"[a-z]+", now.partition(" ")[2])
    hint = re.search(r"^Person: (\d{3})$", situation, re.MULTILINE)
    return Reading(
        slot=SLOTS.index(words[0]),
        levels=[next(level for level, word in enumerate(scale) if word in words) for scale in LEVEL_WORDS],
        recent=[(SLOTS.index(slot), action, FIT_WORDS[fit]) for slot, action, fit in _MOMENT.findall(lately)],
        hint=tuple(map(int, hint[1])) if hint else None,
    )
