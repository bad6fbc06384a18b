"""A Rhythm state as an SVG: meters, the belief against the hidden traits, and the week so far."""

from grpo_lab.envs.rhythm.replies import Digits
from grpo_lab.envs.rhythm.world import DAYS, METERS, SLOTS, WEEK, State

TRAITS = ("sociability", "morning", "work drive")
TRACK = 'fill="currentColor" fill-opacity=".1"'
BAR_WIDTH = 110


def draw(state: State, belief: Digits | None, reveal: bool) -> str:
    day, slot = divmod(state.step, len(SLOTS))
    clock = f"{DAYS[day]} {SLOTS[slot]}" if state.step < WEEK else "The week is over"
    event = f" · event: {state.event}" if state.event and state.step < WEEK else ""
    return (
        '<svg viewBox="0 0 480 250" role="img" font-size="12" fill="currentColor">'
        f'<text y="14" font-size="14" font-weight="600">{clock}{event}</text>'
        f"{_meters(state)}{_traits(state, belief, reveal)}{_calendar(state)}</svg>"
    )


def _meters(state: State) -> str:
    parts = []
    for row, (name, value) in enumerate(zip(METERS, state.meters, strict=True)):
        y = 30 + 20 * row
        colour = "#2f9e6e"
        if value < 0.45:
            colour = "#dc4c3f" if value < 0.25 else "#e0a020"
        parts.append(
            f'<text y="{y + 10}">{name}</text>'
            f'<rect x="76" y="{y}" width="{BAR_WIDTH}" height="12" rx="3" {TRACK}/>'
            f'<rect x="76" y="{y}" width="{value * BAR_WIDTH:.0f}" height="12" rx="3" fill="{colour}"/>'
            f'<text x="192" y="{y + 10}">{value * 100:.0f}</text>'
        )
    return "".join(parts)


def _traits(state: State, belief: Digits | None, reveal: bool) -> str:
    parts = [f'<text x="250" y="108" opacity=".7">○ belief   {"● truth" if reveal else "(truth hidden)"}</text>']
    for row, (name, trait) in enumerate(zip(TRAITS, state.profile, strict=True)):
        y = 36 + 20 * row
        parts.append(f'<text x="250" y="{y + 4}">{name}</text>')
        parts.append(f'<rect x="330" y="{y - 2}" width="{BAR_WIDTH}" height="4" {TRACK}/>')
        if reveal:
            parts.append(f'<circle cx="{330 + trait * BAR_WIDTH:.0f}" cy="{y}" r="4"/>')
            parts.append(f'<text x="450" y="{y + 4}">{trait:.2f}</text>')
        if belief:
            x = 330 + belief[row] / 10 * BAR_WIDTH
            parts.append(f'<circle cx="{x:.0f}" cy="{y}" r="6" fill="none" stroke="currentColor"/>')
    return "".join(parts)


def _calendar(state: State) -> str:
    parts = [
        f'<text x="{68 * day + 33}" y="150" text-anchor="middle" opacity=".7">{name[:3]}</text>'
        for day, name in enumerate(DAYS)
    ]
    for step in range(WEEK):
        day, slot = divmod(step, len(SLOTS))
        x, y = 68 * day + 1, 156 + 23 * slot
        outline = 'stroke="currentColor"' if step == state.step else ""
        parts.append(f'<rect x="{x}" y="{y}" width="65" height="20" rx="4" {TRACK} {outline}/>')
        if step < state.step:
            action = state.past[step].action or "–"
            parts.append(f'<text x="{x + 32}" y="{y + 14}" text-anchor="middle" font-size="11">{action}</text>')
    return "".join(parts)
