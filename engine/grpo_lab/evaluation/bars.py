"""The chart of the policies: its bars, their scale, and its form in plain text."""

from collections.abc import Sequence
from typing import NamedTuple

from grpo_lab.evaluation.measure import Measure
from grpo_lab.evaluation.statistics import Interval

TEXT_WIDTH = 30


class Bar(NamedTuple):
    policies: list[str]
    value: Interval
    written: str

    @property
    def label(self) -> str:
        return " = ".join(self.policies)


class Scale(NamedTuple):
    """It always includes 0, where the bars begin."""

    low: float
    high: float

    @classmethod
    def of(cls, bars: Sequence[Bar], measure: Measure) -> "Scale":
        if measure.kind != "reward":
            return cls(0.0, 1.0)
        low = min(0.0, *(bar.value.low for bar in bars))
        high = max(0.0, *(bar.value.high for bar in bars))
        return cls(low, high if high > low else 1.0)

    def span(self, first: float, second: float) -> tuple[float, float]:
        """Where it starts and ends, as shares of the chart's width."""
        start, end = sorted((first, second))
        return (start - self.low) / (self.high - self.low), (end - self.low) / (self.high - self.low)


def text_chart(bars: Sequence[Bar], measure: Measure) -> list[str]:
    scale = Scale.of(bars, measure)
    label_width, value_width = max(len(bar.label) for bar in bars), max(len(bar.written) for bar in bars)
    lines = [measure.title]
    for bar in bars:
        start, end = (round(TEXT_WIDTH * share) for share in scale.span(0.0, bar.value.mean))
        drawn = " " * start + "█" * (end - start)
        lines.append(f"{bar.label:<{label_width}}  {bar.written:>{value_width}}  {drawn}".rstrip())
    return lines
