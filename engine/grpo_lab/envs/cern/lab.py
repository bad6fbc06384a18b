"""The state of one search, and what each action does to it. Pure functions of immutable states."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from grpo_lab.core.seeds import derive_seed
from grpo_lab.envs.cern import statistics
from grpo_lab.envs.cern.actions import ACTIONS, Action
from grpo_lab.envs.cern.world import (
    ANGULAR_SHAPES,
    BACKGROUND_ANGLES,
    BIN_WIDTH,
    CALIBRATION_ERROR,
    CONTROL_SAMPLE,
    WINDOW,
    Fill,
    Floats,
    World,
    expected,
    exposure,
    measured_bias,
    observed,
    production,
)

MAX_STEPS = 18
BUDGET = 100
PRICE = {13: 0.35, 8: 0.2}  # credits for an inverse femtobarn, by TeV
RESULTS = frozenset({"fit", "test_significance", "measure_spin"})  # void once the spectrum changes
RESHAPING = ("collect", "select_channel", "estimate_systematics")


class Scan(NamedTuple):
    mass: float
    local: float
    overall: float  # after the look-elsewhere correction
    reach: float  # the significance that theory's faintest particle would have had


@dataclass(frozen=True)
class Lab:
    """Steps up to the scan are a pipeline: once set up, they follow new data and a new channel."""

    world: World
    step: int = 0
    credits: float = BUDGET
    energy: int = 0
    trigger: str = ""
    fills: tuple[Fill, ...] = ()
    channel: str = ""
    selected: tuple[str, ...] = ()  # every channel so far
    guess: float = 0.0  # where the fit began, in bins
    standing: frozenset[str] = frozenset()  # the actions whose results hold now
    reached: frozenset[str] = frozenset()  # all that were ever done
    refusal: str = ""  # of the last action

    @property
    def correction(self) -> float:
        """What calibration takes off a measured place, in bins."""
        return measured_bias(self.world) / BIN_WIDTH if "calibrate" in self.standing else 0.0

    def mass_at(self, place: float) -> float:
        return self.world.mass_at(place - self.correction)

    def spectrum(self, channel: str) -> tuple[Floats, Floats]:
        """The counts, and the background as it is known now."""
        counts, control = observed(self.world, self.fills, channel)
        background = statistics.fit_background(control) / CONTROL_SAMPLE
        faults = expected(self.world, self.fills, channel)[2] if "estimate_systematics" in self.standing else 0
        return counts, background + faults

    @cached_property
    def scans(self) -> dict[str, Scan]:
        return {channel: self._scan(channel) for channel in self.selected if "scan" in self.standing}

    @cached_property
    def peak(self) -> statistics.PeakFit:
        return statistics.fit_peak(*self.spectrum(self.channel), self.guess)

    @property
    def mass(self) -> tuple[float, float]:
        """The fitted mass and its error, which knows nothing of a bias until calibration."""
        mass, calibration = self.mass_at(self.peak.place), CALIBRATION_ERROR * ("calibrate" in self.standing)
        return mass, mass * math.hypot(self.peak.error * BIN_WIDTH, calibration)

    @cached_property
    def significance(self) -> float:
        """Local, at the fitted mass."""
        return float(statistics.significances(*self.spectrum(self.channel))[statistics.window_at(self.peak.place)])

    @cached_property
    def spin_chances(self) -> Floats:
        start = statistics.window_at(self.peak.place)
        counts, background = (float(each[start : start + WINDOW].sum()) for each in self.spectrum(self.channel))
        signal, *rest = (each[start : start + WINDOW].sum() for each in expected(self.world, self.fills, self.channel))
        spin = self.world.particle.spin if self.world.particle else 0
        mixture = signal * ANGULAR_SHAPES[spin] + sum(rest) * BACKGROUND_ANGLES
        rng = np.random.default_rng(derive_seed("angles", self.world.seed, self.channel, len(self.fills), start))
        return statistics.spin_chances(rng.multinomial(int(counts), mixture / mixture.sum()).astype(float), background)

    def _scan(self, channel: str) -> Scan:
        local = statistics.significances(*self.spectrum(channel))
        best = int(local.argmax())
        rates = np.array(
            [exposure(fill, channel) * np.array(production(self.world, fill.energy)) for fill in self.fills]
        )
        signal, background = rates.sum(axis=0)
        reach = self.world.faintest * signal / math.sqrt(background)
        highest = float(local[best])
        return Scan(self.mass_at(best + WINDOW / 2), highest, statistics.look_elsewhere(highest), float(reach))


def cost_of(lab: Lab, action: Action) -> float:
    return action.values["luminosity"] * PRICE[lab.energy] if action.name == "collect" else ACTIONS[action.name].cost


def perform(lab: Lab, action: Action | None) -> Lab:
    """An action that is refused, like a reply that is none, only uses up a step."""
    waited = replace(lab, step=lab.step + 1)
    if action is None:
        return replace(waited, refusal="that was not an action")
    name = action.name
    missing = [need for need in ACTIONS[name].needs if need not in lab.standing]
    if missing:
        return replace(waited, refusal=f"{name} needs {missing[0]}")
    if cost_of(lab, action) > lab.credits:
        return replace(waited, refusal=f"{name} costs too much")
    changes = _changes(lab, action)
    if name in lab.standing and all(getattr(lab, key) == value for key, value in changes.items()):
        return replace(waited, refusal=f"{name} is already done")
    standing = lab.standing - RESULTS if name in (*RESHAPING, "fit") else lab.standing
    return replace(
        waited,
        **changes,
        credits=lab.credits - cost_of(lab, action),
        standing=standing | {name},
        reached=lab.reached | {name},
        refusal="",
    )


def _changes(lab: Lab, action: Action) -> dict[str, Any]:
    values = action.values
    match action.name:
        case "set_beam" | "set_trigger":
            return dict(values)
        case "collect":
            return {"fills": (*lab.fills, Fill(lab.energy, lab.trigger, values["luminosity"]))}
        case "select_channel":
            return {"channel": values["channel"], "selected": tuple(dict.fromkeys([*lab.selected, values["channel"]]))}
        case "fit":
            return {"guess": lab.world.place_of(values["mass"]) + lab.correction}
    return {}
