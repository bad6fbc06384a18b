"""A search as an SVG: the mass spectrum, with the background and the fit as far as they are known."""

import numpy as np

from grpo_lab.envs.cern.actions import Action
from grpo_lab.envs.cern.lab import MAX_STEPS, Lab
from grpo_lab.envs.cern.world import BINS, CENTRES, Floats, peak

LEFT, WIDTH, BASE, HEIGHT = 44, 428, 208, 160


def draw(lab: Lab, conclusion: Action | None, reveal: bool) -> str:
    luminosity = sum(fill.luminosity for fill in lab.fills)
    heading = f"Step {lab.step} of {MAX_STEPS} · {lab.credits:.0f} credits · {luminosity:.0f} fb⁻¹"
    ending = f" · {conclusion.name.replace('_', ' ')}" if conclusion else ""
    ticks = "".join(
        f'<text x="{_x(place):.0f}" y="{BASE + 14}" text-anchor="middle" opacity=".7">{lab.mass_at(place):.0f}</text>'
        for place in range(3, BINS, 9)
    )
    waiting = '<text x="258" y="130" text-anchor="middle" opacity=".6">The spectrum appears with the histogram.</text>'
    return (
        '<svg viewBox="0 0 480 250" role="img" font-size="12" fill="currentColor">'
        f'<text y="14" font-size="14" font-weight="600">{heading}{ending}</text>'
        f'<path d="M{LEFT} {BASE - HEIGHT}V{BASE}h{WIDTH}" fill="none" stroke="currentColor" opacity=".4"/>{ticks}'
        f'<text x="258" y="{BASE + 32}" text-anchor="middle" opacity=".7">{lab.channel} mass (GeV)</text>'
        f"{_spectrum(lab) if 'histogram' in lab.standing else waiting}{_truth(lab) if reveal else ''}</svg>"
    )


def _x(place: float) -> float:
    return LEFT + WIDTH * place / BINS


def _spectrum(lab: Lab) -> str:
    counts, background = lab.spectrum(lab.channel)
    top = max(1.0, float((counts + np.sqrt(counts)).max()))

    def y(events: Floats) -> list[float]:
        return (BASE - HEIGHT * np.clip(events / top, 0, 1)).round(1).tolist()

    def line(events: Floats, colour: str) -> str:
        points = " ".join(f"{_x(place):.1f},{height}" for place, height in zip(CENTRES, y(events), strict=True))
        return f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'

    parts = [f'<text x="{LEFT - 4}" y="{BASE - HEIGHT + 8}" text-anchor="end" opacity=".7">{top:.0f}</text>']
    if "fit" in lab.standing:
        parts.append(line(background + lab.peak.events * peak(lab.peak.place), "#dc4c3f"))
        tested = f", Z {lab.significance:.1f}" if "test_significance" in lab.standing else ""
        result = f"{lab.mass[0]:.1f} ± {lab.mass[1]:.1f} GeV{tested}"
        parts.append(f'<text x="472" y="52" text-anchor="end" fill="#dc4c3f">{result}</text>')
    if "subtract_background" in lab.standing:
        parts.append(line(background, "#0ea5e9"))
    for place, middle, low, high in zip(
        CENTRES, *(y(counts + side * np.sqrt(counts)) for side in (0, -1, 1)), strict=True
    ):
        parts.append(f'<path d="M{_x(place):.1f} {low}V{high}" stroke="currentColor" opacity=".5"/>')
        parts.append(f'<circle cx="{_x(place):.1f}" cy="{middle}" r="1.8"/>')
    return "".join(parts)


def _truth(lab: Lab) -> str:
    world, particle = lab.world, lab.world.particle
    truth = f"{particle.mass:.1f} GeV, {particle.channel}, spin {particle.spin}" if particle else "no particle"
    decoy = "" if world.decoy is None else f"; a decoy near {lab.mass_at(world.decoy):.0f}"
    return f'<text y="32" fill="#22a06b">Truth: {truth}; mass scale off by {world.mass_bias:+.1%}{decoy}</text>'
