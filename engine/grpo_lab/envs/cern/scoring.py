"""Judging a search's conclusion. Being right pays only with the evidence for it."""

from typing import NamedTuple

from grpo_lab.envs.cern.actions import Action
from grpo_lab.envs.cern.lab import Lab

DISCOVERY_Z = 5.0
EXCESS_Z = 3.0  # global
NEEDED_REACH = 5.0
CLOSE_MASS, SAME_PEAK = 0.01, 0.05  # as shares of the mass
WRONG, UNPROVEN = -1.0, -0.5


class Judgement(NamedTuple):
    is_true: bool
    is_proven: bool
    quality: float = 1.0
    mass_error: float | None = None

    @property
    def is_right(self) -> bool:
        return self.is_true and self.is_proven

    @property
    def discovery(self) -> float:
        if self.is_right:
            return self.quality
        return UNPROVEN if self.is_true else WRONG


def judge(lab: Lab, conclusion: Action) -> Judgement:
    particle, stated = lab.world.particle, conclusion.values
    if conclusion.name == "report_null":
        scans = [lab.scans.get(channel) for channel in lab.world.hinted]
        is_proven = all(scan and scan.reach >= NEEDED_REACH and scan.overall < EXCESS_Z for scan in scans)
        return Judgement(particle is None, is_proven)
    if particle is None:
        return Judgement(False, False)
    error = abs(stated["mass"] / particle.mass - 1)
    is_proven = (
        "test_significance" in lab.standing
        and lab.significance >= DISCOVERY_Z
        and abs(lab.mass[0] / particle.mass - 1) <= SAME_PEAK  # the particle's peak, and not a decoy's
    )
    quality = 0.2 + 0.4 * (error <= CLOSE_MASS) + 0.2 * (stated["channel"] == particle.channel)
    return Judgement(error <= SAME_PEAK, is_proven, quality + 0.2 * (stated["spin"] == particle.spin), error)
