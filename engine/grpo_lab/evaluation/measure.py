"""The one figure that a verdict opens with, in the unit that people ask in: the share right, an F1, or the reward."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from grpo_lab.evaluation.statistics import Interval, difference, mean_interval, share_interval

Kind = Literal["success", "slot_f1", "token_f1", "reward"]
TITLES: dict[Kind, str] = {"success": "Success", "slot_f1": "Slot F1", "token_f1": "Token F1", "reward": "Reward"}


class Measure(BaseModel):
    kind: Kind
    count: int  # of the problems that it applies to
    unit: str  # rows, problems or episodes
    policies: dict[str, Interval]
    judged_vs: dict[str, Interval]
    start_vs_base: Interval | None

    @property
    def title(self) -> str:
        return TITLES[self.kind]

    def of(self, policy: str) -> str:
        return self.written(self.policies[policy].mean)

    def written(self, value: float) -> str:
        return percent(value) if self.kind == "success" else f"{value:z.3f}"

    def written_difference(self, gain: Interval) -> str:
        if self.kind != "success":
            return str(gain)
        return f"{100 * gain.mean:+z.1f} points [{100 * gain.low:+z.1f}, {100 * gain.high:+z.1f}]"


def percent(share: float) -> str:
    if 0 < share < 1:  # nearly all is not all, and a few are not none
        share = min(max(share, 0.001), 0.999)
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def measure_of(kind: Kind, values: Mapping[str, Sequence[float]], judged: str, unit: str, paired: bool) -> Measure:
    """`values` has each policy's figure on each problem."""
    own_interval = share_interval if kind == "success" else mean_interval
    policies, judged_vs = {}, {}
    for name, own in values.items():
        policies[name] = own_interval(own)
        if kind != "reward":  # the others are shares
            policies[name].low, policies[name].high = max(0.0, policies[name].low), min(1.0, policies[name].high)
        if name != judged:
            judged_vs[name] = difference(values[judged], own, paired)
    start_vs_base = None
    if "start" in values and "base" in values:
        start_vs_base = difference(values["start"], values["base"], paired)
    return Measure(
        kind=kind,
        count=len(values[judged]),
        unit=unit,
        policies=policies,
        judged_vs=judged_vs,
        start_vs_base=start_vs_base,
    )
