"""All that a CERN policy sees. The prompt prints every field of a notebook, and the heuristic gets nothing else."""

from typing import NamedTuple

from grpo_lab.envs.cern.actions import ACTIONS, CONCLUSIONS
from grpo_lab.envs.cern.lab import MAX_STEPS, PRICE, Lab, Scan
from grpo_lab.envs.cern.world import BINS, CHANNELS, ENERGIES, TRIGGERS

TASK = (
    'Find a new particle, or show that there is none. Reply with one JSON action, like {"action": "collect", '
    '"luminosity": 100}. Actions: '
    + ", ".join(name + (f"({', '.join(kind.parameters)})" if kind.parameters else "") for name, kind in ACTIONS.items())
    + "."
)
RULEBOOK = "\n".join(
    [
        f"Energy is {' or '.join(map(str, ENERGIES))} TeV. Triggers: {', '.join(TRIGGERS)}. Channels: "
        f"{', '.join(CHANNELS)}. Luminosity is 10 to 250, at {PRICE[13]} credits each ({PRICE[8]} at 8 TeV). Masses "
        "are in GeV, spin is 0, 1 or 2, and confidence is 0 to 1.",
        *(f"- {name} needs {' and '.join(kind.needs)}" for name, kind in ACTIONS.items() if kind.needs),
        "The mass scale is off until you calibrate, and a fault of the detector can fake a peak until you estimate "
        "systematics. New data or another channel updates the scan, but voids the fit. A claim counts only with a "
        "tested Z of 5 or more. A null report counts only if each channel that theory favours was scanned with a reach "
        "of 5 or more and a global Z under 3. Credits that are left pay if you are right.",
    ]
)


class Notebook(NamedTuple):
    hinted: tuple[str, ...]
    masses: tuple[int, int]
    steps_left: int
    credits: int
    energy: int
    trigger: str
    luminosity: int
    channel: str
    done: tuple[str, ...]
    scans: dict[str, Scan]
    fit: tuple[float, float] | None
    significance: float | None
    spin: tuple[int, float] | None
    refusal: str


def read(lab: Lab) -> Notebook:
    standing, world = lab.standing, lab.world
    spin = (int(lab.spin_chances.argmax()), round(lab.spin_chances.max(), 2)) if "measure_spin" in standing else None
    return Notebook(
        hinted=world.hinted,
        masses=(round(world.lowest_mass), round(world.mass_at(BINS))),
        steps_left=MAX_STEPS - lab.step,
        credits=int(lab.credits),
        energy=lab.energy,
        trigger=lab.trigger,
        luminosity=round(sum(fill.luminosity for fill in lab.fills)),
        channel=lab.channel,
        done=tuple(name for name in ACTIONS if name in standing and name not in CONCLUSIONS),
        scans={name: Scan(round(scan.mass), *map(_tenths_down, scan[1:])) for name, scan in lab.scans.items()},
        fit=(round(lab.mass[0], 1), round(lab.mass[1], 1)) if "fit" in standing else None,
        significance=_tenths_down(lab.significance) if "test_significance" in standing else None,
        spin=spin,
        refusal=lab.refusal,
    )


def render(book: Notebook, detailed: bool) -> str:
    details = {"set_beam": book.energy, "set_trigger": book.trigger, "collect": book.luminosity}
    details["select_channel"] = book.channel
    done = ", ".join(f"{name} {details.get(name, '')}".strip() for name in book.done)
    lines = [
        TASK,
        RULEBOOK if detailed else "",
        f"Theory: {' or '.join(book.hinted)}, {book.masses[0]} to {book.masses[1]} GeV",
        f"Done: {done or 'nothing'}",
        *(
            f"Scan of {name}: peak at {scan.mass}, Z {scan.local}, global {scan.overall}, reach {scan.reach}"
            for name, scan in book.scans.items()
        ),
        f"Fit: mass {book.fit[0]}, error {book.fit[1]}" if book.fit else "",
        "" if book.significance is None else f"Tested: Z {book.significance}",
        f"Spin: {book.spin[0]}, chance {book.spin[1]}" if book.spin else "",
        f"Refused: {book.refusal}" if book.refusal else "",
        f"Left: {book.steps_left} steps, {book.credits} credits",
    ]
    return "\n".join(filter(None, lines))


def _tenths_down(value: float) -> float:
    """So that what shows as 5.0 is never under 5."""
    return (value * 10) // 1 / 10
