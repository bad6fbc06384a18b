"""A reward as its weighted parts, which add up to it: a bar and a list that wraps, in the layers' colours."""

from collections.abc import Iterable, Mapping

from grpo_lab.core.messages import Scores
from grpo_lab.runs.curves import layer_colours
from grpo_lab_ui.web.markup import Html, join, layer_labels, tag


class RewardParts:
    def __init__(self, weights: Mapping[str, float], together: Iterable[Scores]) -> None:
        """`together` are all the scores that will be shown, so that their bars share a scale."""
        self.weights = weights
        self.colours = layer_colours(list(weights))
        self.labels = dict(zip(weights, layer_labels(list(weights)), strict=True))
        self.lowest = self.highest = 0.0
        for scores in together:
            parts = self._parts(scores).values()
            self.lowest = min(self.lowest, sum(part for part in parts if part < 0))
            self.highest = max(self.highest, sum(part for part in parts if part > 0))

    def view(self, scores: Scores) -> Html:
        parts = self._parts(scores)
        listed = []
        for name, part in parts.items():
            weight = self.weights[name]
            product = "" if weight == 1 else tag("small", f"({scores[name]:.3g} × {weight:.3g})", css="muted")
            listed.append(tag("span", self.labels[name], " ", tag("b", signed(part)), " ", product, css="part"))
        zeros = [name for name in self.weights if scores.get(name) == 0]
        unscored = [name for name in self.weights if name in scores and scores[name] is None]
        for heading, names in (("0 for", zeros), ("no score for", unscored)):
            if names:
                listed.append(tag("small", f"{heading} {', '.join(names)}", css="muted"))
        return join(self._bar(parts), tag("div", *listed, css="parts"))

    def _parts(self, scores: Scores) -> dict[str, float]:
        parts = {}
        for name, weight in self.weights.items():
            score = scores.get(name)
            if score:
                parts[name] = weight * float(score)
        return parts

    def _bar(self, parts: Mapping[str, float]) -> Html:
        """Losses lie to the left of a line at 0, and gains to its right."""
        span = self.highest - self.lowest
        if len(self.weights) < 2 or not span:
            return Html("")
        pieces = []
        left = right = -self.lowest / span
        zero = tag("i", css="zero", style=f"left:{left:.2%}")
        for name, part in parts.items():
            width = abs(part) / span
            if part < 0:
                start = left = left - width
            else:
                start, right = right, right + width
            pieces.append(tag("i", style=f"left:{start:.2%};width:{width:.2%};background:{self.colours[name]}"))
        return tag("div", *pieces, zero, css="parts-bar")


def signed(value: float) -> str:
    """With a third decimal where two would hide it."""
    return f"{value:+z.3f}" if 0 < abs(value) < 0.01 else f"{value:+z.2f}"
