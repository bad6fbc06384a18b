"""Running any policy on the held-out problems, and the scripted baselines."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

from engine.config import Eval
from engine.envs.contract import Problem, Reply
from engine.errors import InputError
from engine.rollouts.collector import Actor, Rollout, collect
from engine.rollouts.scripted import fixed_actor, scripted_actor
from engine.task import Task

SAMPLING_SEED = 0  # the same for every policy and run, so that comparisons are paired


class PolicyScore(BaseModel):
    mean: float
    layers: dict[str, float | None]
    figures: dict[str, float]
    reply: str | None = None  # the constant policy's


class Trial(NamedTuple):
    """A policy's result on each problem."""

    totals: list[float]
    layers: dict[str, list[float | None]]
    score: PolicyScore


class HeldOut:
    def __init__(self, task: Task, settings: Eval) -> None:
        if not settings.episodes:
            raise InputError("eval.episodes: is 0, so there are no held-out problems. Add --set eval.episodes=200.")
        self.task, self.env, self.weights = task, task.env, task.weights
        available = self.env.held_out_size(settings.split)
        if available == 0:
            raise InputError(
                f"eval.split: no row is held out for {settings.split}. Add rows, or raise env.test_fraction."
            )
        self.whole_episodes = self.env.whole_episodes if settings.mode == "auto" else settings.mode == "episodes"
        count = min(settings.episodes, available or settings.episodes)
        mode = "episodes" if self.whole_episodes else "decisions"
        self.settings = settings.model_copy(update={"episodes": count, "mode": mode})
        self.states = [self.env.problem(settings.split, index) for index in range(count)]
        self.problems = [Problem(state.seed) for state in self.states] if self.whole_episodes else self.states

    def trial(self, actor: Actor) -> Trial:
        rollouts = self._roll_out(actor, self.problems, None if self.whole_episodes else 1)
        totals = [rollout.total(self.weights) for rollout in rollouts]
        scores = [rollout.layers for rollout in rollouts]
        layers = {name: [each.get(name) for each in scores] for name in self.weights}
        figures = self.env.figures([turn.outcome for rollout in rollouts for turn in rollout.turns])
        means = {name: _mean_where_given(values) for name, values in layers.items()}
        return Trial(totals, layers, PolicyScore(mean=fmean(totals), layers=means, figures=dict(figures)))

    def baselines(self) -> dict[str, Trial]:
        constant = self.best_constant()
        scripted = self.env.scripted_policies()
        trials = {name: self.trial(scripted_actor(policy)) for name, policy in scripted.items()}
        return ({"constant": constant} if constant else {}) | trials

    def best_constant(self) -> Trial | None:
        """Chosen in hindsight on these very problems, which makes it the hardest fixed reply to beat."""
        trials = []
        for text in self.env.constant_replies(self.problems):
            trials.append(self.trial(fixed_actor(Reply(text))))
            trials[-1].score.reply = text
        return max(trials, key=lambda trial: trial.score.mean, default=None)

    def totals_with_own_and_swapped_prompts(self, greedy: Actor) -> tuple[list[float], list[float]]:
        """One decision in each state, then the same with each state shown its neighbour's prompt."""
        own = self._roll_out(greedy, self.states, 1)
        responses = [rollout.turns[0].response for rollout in own]
        # A greedy reply depends on the prompt alone, so moving the replies moves the prompts.
        moved = iter(responses[1:] + responses[:1])
        swapped = self._roll_out(lambda requests: [next(moved) for _ in requests], self.states, 1)
        return [each.total(self.weights) for each in own], [each.total(self.weights) for each in swapped]

    def _roll_out(self, actor: Actor, problems: Sequence[Problem], horizon: int | None) -> list[Rollout]:
        groups = collect(self.task, problems, actor, seed=SAMPLING_SEED, horizon=horizon)
        return [group.rollouts[0] for group in groups]


def _mean_where_given(values: list[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return fmean(given) if given else None
