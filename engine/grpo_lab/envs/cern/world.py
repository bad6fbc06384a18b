"""What nature and the detector hide, and the collisions that they give."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpo_lab.core.seeds import derive_seed, seeded

Floats = NDArray[np.float64]
BINS = 60
BIN_WIDTH = 0.015  # in ln(mass), and the detector's resolution too, so a peak is as many bins wide at any mass
CENTRES = np.arange(BINS) + 0.5
ANGLES = np.linspace(0.1, 0.9, 5)  # bins of |cos θ|
ANGULAR_SHAPES = np.array([np.ones(5), 1 + 3 * ANGLES**2, 1.02 - ANGLES**4])  # by spin
ANGULAR_SHAPES /= ANGULAR_SHAPES.sum(axis=1, keepdims=True)
BACKGROUND_ANGLES = (1 + ANGLES**2) / (1 + ANGLES**2).sum()
CONTROL_SAMPLE = 50  # times the data's size
CALIBRATION_ERROR = 0.001

CHANNELS = {"diphoton": 1.0, "dilepton": 0.6, "four_lepton": 0.25, "dijet": 6.0}  # and their relative backgrounds
TRIGGER_FOR = {"diphoton": "photon", "dilepton": "lepton", "four_lepton": "lepton", "dijet": "jet"}
TRIGGERS = ("photon", "lepton", "jet", "inclusive")
ENERGIES = (13, 8)  # TeV
REFERENCE_LUMINOSITY = 100.0  # inverse femtobarns
REFERENCE_BACKGROUND = 12_000.0  # events in the whole spectrum
SLOPE = 0.04  # the background's fall in ln(events) a bin
WINDOW = 3  # bins that a significance counts
IN_WINDOW = 0.86  # of a peak's events


class Scenario(NamedTuple):
    lowest_mass: float  # GeV, where the spectrum begins
    channels: tuple[str, ...]  # the particle's likeliest decay is one of these
    spins: tuple[int, ...]
    strength: float = 1.0
    mass: float | None = None
    empty_share: float = 0.0
    has_decoy: bool = False


class Level(NamedTuple):
    significance: tuple[float, float]  # at the reference luminosity, 13 TeV and the best trigger
    mass_bias: float  # at most
    hinted_channels: int


SCENARIOS = {
    "diphoton": Scenario(400, ("diphoton",), (0, 2), strength=1.2),
    "boson125": Scenario(80, ("diphoton", "four_lepton"), (0,), mass=125.0),
    "dilepton": Scenario(1200, ("dilepton",), (1, 2)),
    "weak": Scenario(200, ("diphoton", "dilepton", "dijet"), (0, 1, 2), 0.75, empty_share=0.25, has_decoy=True),
}
LEVELS = {"easy": Level((12, 15), 0.01, 1), "medium": Level((8.5, 11), 0.025, 1), "hard": Level((7.5, 9.5), 0.04, 2)}


class Particle(NamedTuple):
    mass: float
    width: float  # as a share of the mass
    cross_section: float  # femtobarns at 13 TeV
    spin: int
    branching: tuple[float, ...]  # in CHANNELS' order

    @property
    def channel(self) -> str:
        return list(CHANNELS)[int(np.argmax(self.branching))]


class World(NamedTuple):
    seed: int
    lowest_mass: float
    hinted: tuple[str, ...]  # the channels that theory favours
    faintest: float  # the least significance that theory allows, at the reference luminosity
    particle: Particle | None
    mass_bias: float  # in ln(mass)
    decoy: float | None  # where a fault of the detector makes a bump, in bins

    def mass_at(self, place: float) -> float:
        return self.lowest_mass * math.exp(place * BIN_WIDTH)

    def place_of(self, mass: float) -> float:
        return math.log(mass / self.lowest_mass) / BIN_WIDTH


class Fill(NamedTuple):
    """One period of taking data."""

    energy: int
    trigger: str
    luminosity: float


def make_world(seed: int, scenario: str, difficulty: str) -> World:
    rng = seeded("cern", seed)
    kind = SCENARIOS[rng.choice(list(SCENARIOS)) if scenario == "mixed" else scenario]
    level = LEVELS[difficulty if difficulty != "mixed" else rng.choice(list(LEVELS))]
    channel = rng.choice(kind.channels)
    hinted = [channel, *rng.sample([name for name in CHANNELS if name != channel], level.hinted_channels - 1)]
    rng.shuffle(hinted)
    place, bias = rng.uniform(12, BINS - 12), rng.uniform(-level.mass_bias, level.mass_bias)
    world = World(seed, kind.lowest_mass, tuple(hinted), kind.strength * level.significance[0], None, bias, None)
    place = world.place_of(kind.mass) if kind.mass else place
    if kind.has_decoy:
        world = world._replace(decoy=place + rng.uniform(9, 14) * (1 if place < BINS / 2 else -1))
    if rng.random() < kind.empty_share:
        return world
    branching = tuple(0.88 if name == channel else 0.04 for name in CHANNELS)
    events = _events_for(kind.strength * rng.uniform(*level.significance), channel, place)
    cross_section = events / REFERENCE_LUMINOSITY / max(branching)
    spin = rng.choice(kind.spins)
    return world._replace(
        particle=Particle(world.mass_at(place), rng.uniform(0, 0.004), cross_section, spin, branching)
    )


def peak(place: float | Floats, width: float = 1.0) -> Floats:
    """The share of a peak's events in each bin."""
    return np.exp(-0.5 * ((CENTRES - place) / width) ** 2) / (width * math.sqrt(2 * math.pi))


def exposure(fill: Fill, channel: str) -> float:
    """As a multiple of the reference."""
    efficiency = {TRIGGER_FOR[channel]: 1.0, "inclusive": 0.8}.get(fill.trigger, 0.02)
    return efficiency * fill.luminosity / REFERENCE_LUMINOSITY


def production(world: World, energy: int) -> tuple[float, float]:
    """The rates of signal and background, against 13 TeV's. Heavy things need energy most."""
    share = world.mass_at(BINS / 2) / 1000
    signal = (energy / 13) * ((1 - share / energy) / (1 - share / 13)) ** 12
    return signal, signal**0.7


def expected(world: World, fills: tuple[Fill, ...], channel: str) -> tuple[Floats, Floats, Floats]:
    """Signal, background and decoy events in each bin of measured mass."""
    for_signal = sum(exposure(fill, channel) * production(world, fill.energy)[0] for fill in fills)
    for_background = sum(exposure(fill, channel) * production(world, fill.energy)[1] for fill in fills)
    signal, decoy = np.zeros(BINS), np.zeros(BINS)
    particle = world.particle
    if particle:
        events = REFERENCE_LUMINOSITY * particle.cross_section * particle.branching[list(CHANNELS).index(channel)]
        place = world.place_of(particle.mass) + world.mass_bias / BIN_WIDTH
        signal = for_signal * events * peak(place, math.hypot(1, particle.width / BIN_WIDTH))
    if world.decoy is not None:
        decoy = for_background * _events_for(7.5, channel, world.decoy) * peak(world.decoy)
    return signal, for_background * _background(channel), decoy


@lru_cache(maxsize=4096)
def observed(world: World, fills: tuple[Fill, ...], channel: str) -> tuple[Floats, Floats]:
    """Events in the data, and in a control sample that holds background alone. More fills only add to them."""
    if not fills:
        return np.zeros(BINS), np.zeros(BINS)
    signal, background, decoy = expected(world, fills[-1:], channel)
    rng = np.random.default_rng(derive_seed("collisions", world.seed, channel, len(fills)))
    data, control = observed(world, fills[:-1], channel)
    return data + rng.poisson(signal + background + decoy), control + rng.poisson(CONTROL_SAMPLE * background)


def measured_bias(world: World) -> float:
    return world.mass_bias + seeded("calibration", world.seed).gauss(0, CALIBRATION_ERROR)


def _background(channel: str) -> Floats:
    shape = np.exp(-SLOPE * CENTRES)
    return CHANNELS[channel] * REFERENCE_BACKGROUND * shape / shape.sum()


def _events_for(significance: float, channel: str, place: float) -> float:
    """About how many give a peak here that significance."""
    background = WINDOW * _background(channel)[int(place)]
    return (significance * math.sqrt(background) + significance**2 / 6) / IN_WINDOW
