"""The sentences that open a verdict: how good the model is, and which part of its training made it so."""

from typing import NamedTuple

from pydantic import BaseModel

from grpo_lab.evaluation.measure import Measure
from grpo_lab.evaluation.statistics import Interval


class History(BaseModel):
    """How the run's own policies came about."""

    from_adapter: bool
    supervised_steps: int
    grpo_steps: dict[str, int]  # by policy. The start has 0, and a policy that is not the run's own is absent.

    @property
    def before_grpo(self) -> str | None:
        """What made the start differ from the base, if anything did."""
        if self.from_adapter and self.supervised_steps:
            return "the starting adapter with supervised tuning"
        if self.from_adapter:
            return "the starting adapter"
        return "supervised tuning" if self.supervised_steps else None

    @property
    def origin(self) -> str:
        """The policy that was there before the run trained anything, or the nearest that is measured."""
        return "start" if self.from_adapter and not self.supervised_steps else "base"


class _Phase(NamedTuple):
    name: str
    before: str  # a policy
    after: str
    gain: Interval


def against_rival(measure: Measure, judged: str, rival: str) -> str:
    figure = _figure(measure, judged)
    return f"“{judged}”: {figure}, against {measure.of(rival)} for “{rival}”."


def since_origin(measure: Measure, history: History, judged: str) -> str:
    origin = history.origin
    if origin == judged:
        origin = "base"
    before, direction = measure.of(origin), measure.judged_vs[origin].direction
    if origin == "start":
        before += " for the adapter that it started from"
    if direction:
        change = f"{'up' if direction > 0 else 'down'} from {before}"
    else:
        change = f"with no measurable change from {before}"
    return _sentence(f"{_figure(measure, judged)}, {change}")


def credit(measure: Measure, history: History, judged: str, reward_gain: Interval | None) -> str:
    """`reward_gain` is the judged policy's over the start, which may be there when the measure's is not."""
    phases = []
    if history.supervised_steps and history.before_grpo and measure.start_vs_base:
        phases.append(_Phase(history.before_grpo, "base", "start", measure.start_vs_base))
    if history.grpo_steps[judged]:
        phases.append(_Phase("GRPO", "start", judged, measure.judged_vs["start"]))
    if not phases:
        return ""
    overall = measure.judged_vs[history.origin].direction
    directions = [phase.gain.direction for phase in phases]
    if overall and not any(directions):
        return f"Neither {phases[0].name} nor GRPO made a measurable difference alone."

    clauses = []
    for phase in phases:
        before, after = measure.of(phase.before), measure.of(phase.after)
        direction = phase.gain.direction
        if direction and direction == overall and sum(map(abs, directions)) == 1:
            clauses.append(f"{phase.name} {'did this' if direction > 0 else 'made it worse'}")
        elif direction:
            clauses.append(f"{phase.name} {'raised' if direction > 0 else 'lowered'} it from {before} to {after}")
        elif phase.name == "GRPO" and reward_gain and reward_gain.direction:
            verb = "raised" if reward_gain.direction > 0 else "lowered"
            clauses.append(f"GRPO {verb} the reward, but made no measurable difference to this")
        else:
            clauses.append(f"{phase.name} added nothing measurable")
    if not history.supervised_steps:
        clauses.append("the run had no supervised tuning")
    elif history.grpo_steps.get("trained") == 0:
        clauses.append("the run had no GRPO steps")
    return _sentence("; ".join(clauses))


def which_checkpoint(measure: Measure, history: History, judged: str) -> str:
    """Empty unless the recommended checkpoint is judged and is not the last."""
    step, last = history.grpo_steps[judged], history.grpo_steps.get("trained")
    if judged != "recommended" or last in (None, step):
        return ""
    if step:
        chosen = f"The recommended checkpoint is GRPO step {step:,}, the best on validation."
    else:
        start = "the one from before GRPO" if history.before_grpo else "the base model itself"
        chosen = f"The recommended checkpoint is {start}, as no GRPO checkpoint beat it on validation."
    words = {1: "worse", 0: "not measurably different", -1: "better"}[measure.judged_vs["trained"].direction]
    return f"{chosen} The last GRPO step, {last:,}, gets {measure.of('trained')} here, which is {words}."


def against_constant(measure: Measure) -> str:
    """Empty if the judged policy beats it."""
    gain = measure.judged_vs.get("constant")
    if gain is None or gain.direction > 0:
        return ""
    words = "worse" if gain.direction else "not measurably better"
    return f"It is {words} than giving one reply to everything, which gets {measure.of('constant')}."


def _figure(measure: Measure, policy: str) -> str:
    value, problems = measure.of(policy), f"{measure.count:,} held-out {measure.unit}"
    if measure.kind == "success":
        return f"{value} {'right' if measure.unit == 'rows' else 'success'} on {problems}"
    name = {"reward": "mean reward", "slot_f1": "slot F1", "token_f1": "token F1"}[measure.kind]
    return f"{name} of {value} on {problems}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
