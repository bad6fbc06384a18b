"""A life as an SVG: each metric by domain, with what the last step or the crisis did to it."""

from grpo_lab.envs.lifestack.metrics import DOMAINS, domain_levels, goodness
from grpo_lab.envs.lifestack.world import MAX_STEPS, Life

GOOD, BAD = "#22a06b", "#dc4c3f"
BAR_WIDTH = 48


def draw(life: Life, reveal: bool) -> str:
    hours, money, energy = life.left
    state = f"Resolved by {life.solved_by}" if life.solved_by else f"Step {life.step} of {MAX_STEPS}"
    panels = "".join(
        _domain(life, domain, 162 * (place % 3), 40 + 88 * (place // 3)) for place, domain in enumerate(DOMAINS)
    )
    return (
        '<svg viewBox="0 0 480 250" role="img" font-size="11" fill="currentColor">'
        f'<text y="14" font-size="14" font-weight="600">{state} · {hours:g} h · ${money:g} · {energy:g} energy</text>'
        f'{panels}<text y="224" opacity=".7">Numbers show the last cascade: green is for the better.</text>'
        f"{_hidden(life) if reveal else ''}</svg>"
    )


def _domain(life: Life, domain: str, x: int, y: int) -> str:
    heading = f"{domain} {domain_levels(life.metrics)[domain]:.0f}"
    parts = [f'<text x="{x}" y="{y}" font-size="12" font-weight="600">{heading}</text>']
    for row, short in enumerate(DOMAINS[domain], start=1):
        name, top = f"{domain}.{short}", y + 16 * row
        level, change = goodness(life.metrics, name), life.metrics[name] - life.before[name]
        colour = GOOD
        if level < 50:
            colour = BAD if level < 35 else "#e0a020"
        bar = f'<rect x="{x + 74}" y="{top - 9}" height="9" rx="2"'
        parts += [
            f'<text x="{x}" y="{top}">{short.replace("_", " ")}</text>',
            f'{bar} width="{BAR_WIDTH}" fill-opacity=".1"/>',
            f'{bar} width="{life.metrics[name] * BAR_WIDTH / 100:.0f}" fill="{colour}"/>',
        ]
        if round(change):
            is_better = level > goodness(life.before, name)
            parts.append(f'<text x="{x + 126}" y="{top}" fill="{GOOD if is_better else BAD}">{change:+.0f}</text>')
    return "".join(parts)


def _hidden(life: Life) -> str:
    poor = [
        action
        for action, take in life.persona.items()
        if take < life.level.effort and action not in ("inspect", "execute")
    ]
    event = f"{life.event.route} closes after step {life.event.step}" if life.event else "no route closes"
    hidden = f"Hidden: {event}; needs repeating: {', '.join(poor) or 'nothing'}"
    return f'<text y="242" font-size="10" fill="{GOOD}">{hidden}</text>'
