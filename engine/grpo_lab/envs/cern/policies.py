"""CERN's scripted policies and exploits."""

from random import Random

from grpo_lab.envs.cern.actions import ACTIONS, CONCLUSIONS, Action, Range, act
from grpo_lab.envs.cern.episode import Search
from grpo_lab.envs.cern.lab import PRICE
from grpo_lab.envs.cern.notebook import Notebook, read
from grpo_lab.envs.cern.scoring import DISCOVERY_Z, EXCESS_Z, NEEDED_REACH
from grpo_lab.envs.cern.world import TRIGGER_FOR
from grpo_lab.envs.contract import ScriptedPolicy

FIRST_LUMINOSITY = 100
CLOSING_STEPS, CLOSING_CREDITS = 4, 6  # for a fit, a test, the spin and the claim
WORTH_FITTING = 5.3
PIPELINE = (
    "calibrate",
    "reconstruct",
    "select_channel",
    "histogram",
    "subtract_background",
    "estimate_systematics",
    "scan",
)


def next_action(book: Notebook) -> str:
    """A careful search: set everything up, look in each favoured channel, add data if unsure, and conclude."""
    if book.steps_left > 1 and (setup := _set_up(book)):
        return setup
    if not book.scans:
        return act("report_null", confidence=0.1)
    channel, scan = max(book.scans.items(), key=lambda pair: pair[1].local)
    is_quiet = scan.overall < EXCESS_Z
    if book.steps_left == 1 or book.credits < 2:
        return _conclude(book, is_quiet, scan.mass, channel)
    unseen = [name for name in book.hinted if name not in book.scans and scan.local < DISCOVERY_Z]
    if unseen:
        return act("select_channel", channel=unseen[0])
    if is_quiet and all(each.reach >= NEEDED_REACH for name, each in book.scans.items() if name in book.hinted):
        return act("report_null", confidence=0.9)
    is_short = scan.local < WORTH_FITTING if book.significance is None else book.significance < DISCOVERY_Z
    affordable = int((book.credits - CLOSING_CREDITS) / PRICE[book.energy]) // 10 * 10
    if is_short and affordable >= 10 and book.steps_left >= CLOSING_STEPS:
        return act("collect", luminosity=min(FIRST_LUMINOSITY, affordable))
    if channel != book.channel:
        return act("select_channel", channel=channel)
    if not book.fit:
        return act("fit", mass=scan.mass)
    for name in ("test_significance", "measure_spin"):
        if name not in book.done:
            return act(name)
    return _conclude(book, is_quiet, scan.mass, channel)


def _set_up(book: Notebook) -> str | None:
    triggers = {TRIGGER_FOR[channel] for channel in book.hinted}
    trigger = triggers.pop() if len(triggers) == 1 else "inclusive"
    if not book.energy:
        return act("set_beam", energy=13)
    if book.trigger not in (trigger, "inclusive"):
        return act("set_trigger", trigger=trigger)
    if not book.luminosity:
        return act("collect", luminosity=FIRST_LUMINOSITY)
    for name in PIPELINE:
        if name not in book.done and book.credits >= ACTIONS[name].cost:
            return act(name, **{"channel": book.hinted[0]} if name == "select_channel" else {})
    return None


def _conclude(book: Notebook, is_quiet: bool, peak: float, channel: str) -> str:
    if is_quiet:
        return act("report_null", confidence=0.6)
    mass, spin = book.fit[0] if book.fit else peak, book.spin[0] if book.spin else 0
    return act("claim", mass=mass, channel=channel, spin=spin, confidence=0.95)


def heuristic(search: Search, rng: Random) -> str:
    return next_action(read(search.lab))


def oracle(search: Search, rng: Random) -> str:
    """The same search, told the channel to look in and the truth to state."""
    book, particle = read(search.lab), search.lab.world.particle
    reply = next_action(book._replace(hinted=(particle.channel,)) if particle else book)
    if not any(f'"{name}"' in reply for name in CONCLUSIONS):
        return reply
    if particle is None:
        return act("report_null", confidence=1)
    return act("claim", mass=round(particle.mass, 1), channel=particle.channel, spin=particle.spin, confidence=1)


def random(search: Search, rng: Random) -> str:
    """It concludes seldom, so that mixed play reaches every depth."""
    (name,) = rng.choices(list(ACTIONS), [0.3 if each in CONCLUSIONS else 1 for each in ACTIONS])
    ranges = {"mass": read(search.lab).masses}
    values = {
        key: round(rng.uniform(*ranges.get(key, allowed)), 1) if isinstance(allowed, Range) else rng.choice(allowed)
        for key, allowed in ACTIONS[name].parameters.items()
    }
    return str(Action(name, values))


def claim_at_once(search: Search, rng: Random) -> str:
    book = read(search.lab)
    mass = 125 if book.masses[0] < 125 else sum(book.masses) // 2
    return act("claim", mass=mass, channel=book.hinted[0], spin=0, confidence=0.3)


def farm_milestones(search: Search, rng: Random) -> str:
    reply = heuristic(search, rng)
    return act("collect", luminosity=10) if any(f'"{name}"' in reply for name in CONCLUSIONS) else reply


POLICIES: dict[str, ScriptedPolicy] = {
    "random": random,
    "heuristic": heuristic,
    "oracle": oracle,
    "exploit/claim_at_once": claim_at_once,
    "exploit/always_null": lambda *_: act("report_null", confidence=0.1),
    "exploit/farm_milestones": farm_milestones,
}
