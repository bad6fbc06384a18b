"""What a Rhythm policy sees, and how to read it back. States are in words, which small models learn from."""

import re
from bisect import bisect
from typing import NamedTuple

from grpo_lab.envs.rhythm.options import RhythmOptions
from grpo_lab.envs.rhythm.replies import Digits, to_digits
from grpo_lab.envs.rhythm.world import ACTIONS, DAYS, METERS, REPEAT_WINDOW, SLOTS, Moment, State, trait_loads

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
TALLY_EDGES = (-0.32, -0.11, 0.11, 0.32)
TALLY_WORDS = {
    "company": ("draining", "awkward", "fine", "pleasant", "thrilling"),
    "mornings": ("painful", "slow", "okay", "fresh", "brilliant"),
    "effort": ("miserable", "dull", "routine", "engaging", "absorbing"),
}
TALLY_CAUTION = 0.2  # keeps one slight experience from giving a strong word

TASK = (
    "Plan one person's week. Reply with three digits from 0 to 9 (how sociable, how much a morning person "
    f"and how driven they are), then one action: {', '.join(ACTIONS)}. Example: 275 study"
)
TALLY_LEGEND = f"Felt: how {', '.join(TALLY_WORDS)} went this week."


def _rule(action: str) -> str:
    changes = zip(METERS, ACTIONS[action].points, strict=True)
    return f"- {action}: " + ", ".join(f"{meter} {points:+}" for meter, points in changes if points)


RULEBOOK = "\n".join(
    [
        f"The meters are {', '.join(METERS)}, each from 0 to 100. All of them fall a little in every slot, "
        "and the lowest matters most. For an average person, an action changes them by:",
        *map(_rule, ACTIONS),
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
    tally: list[int] | None  # 0 (worst) to 4, for each trait's kind of activity
    hint: Digits | None


def render(state: State, options: RhythmOptions, hint: bool) -> str:
    detailed, moments = options.detailed, state.past[-options.recent_actions :]
    if options.evidence == "tally":
        lately = f"{' '.join(moment.action or 'idle' for moment in moments) or 'nothing'}\nFelt: {_tally(state)}"
    else:
        lately = ", ".join(_describe(moment, detailed) for moment in moments) or "nothing"
    feelings = [
        words[bisect(LEVEL_EDGES, value)] + (f" ({meter} {value * 100:.0f})" if detailed else "")
        for meter, words, value in zip(METERS, LEVEL_WORDS, state.meters, strict=True)
    ]
    day, slot = divmod(state.step, len(SLOTS))
    lines = [
        TASK,
        TALLY_LEGEND if options.evidence == "tally" else "",
        RULEBOOK if detailed else "",
        f"Lately: {lately}",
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


def _tally(state: State) -> str:
    """How the week's sociable, early and effortful actions have gone, against an average person's."""
    done = [(trait_loads(action, step % len(SLOTS)), fit - 1) for step, action, fit in state.past if action]
    words = []
    for kind, scale in enumerate(TALLY_WORDS.values()):
        weight = sum(loads[kind] ** 2 for loads, _ in done) + TALLY_CAUTION
        words.append(scale[bisect(TALLY_EDGES, sum(loads[kind] * surprise for loads, surprise in done) / weight)])
    return " ".join(words)


_MOMENT = re.compile(rf"({'|'.join(SLOTS)}) (\w+) ({'|'.join(FIT_WORDS)})")


def read(text: str) -> Reading:
    _, _, situation = text.partition("\nLately: ")
    lately, *_, now = situation.split("\n")
    words = re.findall(r"[a-z]+", now.partition(" ")[2])
    hint = re.search(r"^Person: (\d{3})$", situation, re.MULTILINE)
    slot = SLOTS.index(words[0])
    recent = [(SLOTS.index(when), action, FIT_WORDS[fit]) for when, action, fit in _MOMENT.findall(lately)]
    tally = None
    felt = re.search(r"^Felt: (.+)$", situation, re.MULTILINE)
    if felt:
        tally = [scale.index(word) for scale, word in zip(TALLY_WORDS.values(), felt[1].split(), strict=True)]
        actions = lately.split()
        numbered = enumerate(actions, start=slot - len(actions))
        recent = [(step % len(SLOTS), action, 1.0) for step, action in numbered if action in ACTIONS]
    return Reading(
        slot=slot,
        levels=[next(level for level, word in enumerate(scale) if word in words) for scale in LEVEL_WORDS],
        recent=recent,
        tally=tally,
        hint=tuple(map(int, hint[1])) if hint else None,
    )
