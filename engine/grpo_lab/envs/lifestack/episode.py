"""One crisis: prompts out, replies in, layers scored."""

from dataclasses import dataclass
from statistics import fmean

from grpo_lab.core.messages import Prompt, Reply
from grpo_lab.envs.contract import Episode, Layer, Outcome
from grpo_lab.envs.lifestack.actions import ACTIONS, BUDGET, Resources
from grpo_lab.envs.lifestack.briefing import brief, render
from grpo_lab.envs.lifestack.metrics import DOMAINS, METRICS, wellbeing
from grpo_lab.envs.lifestack.picture import draw
from grpo_lab.envs.lifestack.replies import forecast_accuracy, parse, write
from grpo_lab.envs.lifestack.world import Life, act, cost_of, drift
from grpo_lab.envs.play import Control, Move

WELLBEING_POINTS = 5  # that make a score of 1
# A step that gets nowhere costs more than its form can earn, so stalling never pays.
LAYERS = {
    "format": Layer(0.05, "1 for all five keys with a known action; a half for the action alone."),
    "clean_stop": Layer(0.02, "1 if the reply is the JSON object and nothing else."),
    "valid_target": Layer(0.05, "1 for a real domain or, to execute, an open route."),
    "forecast": Layer(0.1, "How well the stated changes and cost match what happened, from 0 to 1."),
    "milestone": Layer(1.0, "The share of the furthest open route that this step gained."),
    "success": Layer(2.0, "1 for resolving the crisis."),
    "replanning": Layer(0.3, "1, once, for progress after an event has closed a route."),
    "outcome": Layer(0.3, "The change in wellbeing across all six domains."),
    "efficiency": Layer(0.35, "The share of the budget left on success; −1 for a step that gains no milestone."),
    "long_term": Layer(0.3, "The change in wellbeing over five idle steps after the end."),
}


@dataclass
class Struggle(Episode):
    life: Life
    detailed: bool
    replanned: bool = False

    def __post_init__(self) -> None:
        self.columns = {"difficulty": self.life.difficulty, "crisis": self.life.crisis.story}

    @property
    def done(self) -> bool:
        return self.life.is_over

    def observe(self) -> Prompt:
        return [{"role": "user", "content": render(brief(self.life, self.detailed), self.detailed)}]

    def step(self, reply: Reply) -> Outcome:
        parsed, before = parse(reply), self.life
        targets = [route.name for route in before.open_routes] if parsed.action == "execute" else list(DOMAINS)
        is_valid = parsed.action is not None and parsed.target in targets
        self.life = after = act(before, parsed.action if is_valid else None, parsed.target)

        # Only the furthest route counts, so starting every one of them earns no more.
        advance = max(0, _furthest(after, before) - _furthest(before, before))
        solved, was_done = after.solved_by is not None, after.left != before.left
        replans = before.closed is not None and not self.replanned and (advance > 0 or solved)
        self.replanned |= replans
        changes = {name: after.metrics[name] - before.metrics[name] for name in METRICS}
        spare = fmean(have / full for have, full in zip(after.left, BUDGET, strict=True))
        stalling = 0.0 if advance else -1.0
        layers: dict[str, float | None] = {
            "format": parsed.form,
            "clean_stop": float(parsed.stops_cleanly),
            "valid_target": float(is_valid),
            "forecast": forecast_accuracy(parsed, changes, before.left.less(after.left)) if was_done else 0.0,
            "milestone": advance / before.level.milestones,
            "success": float(solved),
            "replanning": float(replans),
            "outcome": (wellbeing(after.metrics) - wellbeing(before.metrics)) / WELLBEING_POINTS,
            "efficiency": spare if solved else stalling,
            "long_term": drift(after) / WELLBEING_POINTS if after.is_over else 0.0,
        }
        facts = {"difficulty": after.difficulty, "solved": solved, "over": after.is_over}
        return Outcome(layers, f"{parsed.action} {parsed.target}" if is_valid else None, facts)

    def picture(self, reveal: bool) -> str:
        return draw(self.life, reveal)

    def moves(self) -> list[Move]:
        """Those that routes call for come first."""
        life, briefing = self.life, brief(self.life, self.detailed)

        def move(label: str, action: str, target: str, *controls: Control) -> Move:
            cost = cost_of(life, action, target)
            reply = write(action, target, {"<forecast>": 999}, cost, "My choice.").replace("999", "<by>")
            forecast = (
                Control("forecast", [*briefing.metrics, *METRICS]),
                Control("by", ["0", "-15", "-8", "8", "15"]),
            )
            return Move(f"{label} ({_price(cost)})", reply, [*controls, *forecast])

        return [
            *(move(f"{' '.join(way.steps[0])}, for {way.name}", *way.steps[0]) for way in briefing.ways if way.steps),
            *(move(f"execute {way.name}", "execute", way.name) for way in briefing.ways if not way.steps),
            *(
                move(f"{name}…", name, "<domain>", Control("domain", list(DOMAINS)))
                for name in ACTIONS
                if name != "execute"
            ),
        ]


def _furthest(life: Life, as_of: Life) -> int:
    return max(life.reached.get(route.name, 0) for route in as_of.open_routes)


def _price(cost: Resources) -> str:
    parts = (
        f"{cost.hours:g} h",
        f"${cost.money:g}" if cost.money else "",
        f"{-cost.energy:+g} energy" if cost.energy else "",
    )
    return ", ".join(filter(None, parts))
