"""Running any policy on the held-out problems, and the scripted baselines."""

from collections.abc import Sequence, Set
from contextlib import closing
from itertools import count, islice

from engine.config_sections import Eval
from engine.envs.contract import Problem, Reply, as_text, images_of, prompt_text
from engine.errors import InputError
from engine.evaluation.trials import Attempt, Case, Trial
from engine.rollouts.collector import Actor, Group, Rollout, collect
from engine.rollouts.scripted import fixed_actor, scripted_actor
from engine.task import Task

CELL_CHARACTERS = 200


def evaluation_size(task: Task) -> int:
    """Problems in the evaluation that ends a run; 0 if it has none."""
    settings = task.config.eval
    available = task.env.held_out_size(settings.split)
    size = settings.episodes if available is None else min(available, settings.episodes)
    return size if size > 1 else 0


class HeldOut:
    def __init__(self, task: Task, settings: Eval, trained_on: Set[str] = frozenset()) -> None:
        """A problem is left out if one of its identities is in `trained_on`."""
        if not settings.episodes:
            raise InputError("eval.episodes: is 0, so there are no held-out problems. Add --set eval.episodes=200.")
        self.task, self.env, self.weights = task, task.env, task.weights
        available = self.env.held_out_size(settings.split)
        if available == 0:
            raise InputError(
                f"eval.split: no row is held out for {settings.split}. Add rows, or raise env.test_fraction."
            )
        offered = (self.env.problem(settings.split, index) for index in islice(count(), available))
        self.states: list[Problem] = []
        self.left_out = 0
        for state in offered:
            if trained_on and self.env.identities(state) & trained_on:
                self.left_out += 1
                continue
            self.states.append(state)
            if len(self.states) == settings.episodes:
                break
        self.whole_episodes = task.trains_on_episodes() if settings.mode == "auto" else settings.mode == "episodes"
        mode = "episodes" if self.whole_episodes else "decisions"
        self.settings = settings.model_copy(update={"episodes": len(self.states), "mode": mode})
        self.problems = [Problem(state.seed) for state in self.states] if self.whole_episodes else self.states

    def cases(self) -> list[Case]:
        if not self.env.repeatable:  # no two policies met the same one
            return [Case(prompt="", answer=None, columns={})] * len(self.problems)
        return [self._case(problem) for problem in self.problems]

    def trial(self, actor: Actor) -> Trial:
        groups = self._roll_out(actor, self.problems, None if self.whole_episodes else 1, self.settings.samples)
        outcomes = [turn.outcome for group in groups for rollout in group.rollouts for turn in rollout.turns]
        attempts = [[self._attempt(rollout) for rollout in group.rollouts] for group in groups]
        outgrown = sum(rollout.outgrew_context for group in groups for rollout in group.rollouts)
        figures = dict(self.env.figures(outcomes)) | (
            {"episodes_that_outgrew_the_context": outgrown} if outgrown else {}
        )
        return Trial(attempts=attempts, figures=figures)

    def scripted_names(self) -> list[str]:
        return [*(["constant"] if self.env.constant_replies(self.problems) else []), *self.env.scripted_policies()]

    def scripted_trial(self, name: str) -> Trial:
        if name != "constant":
            return self.trial(scripted_actor(self.env.scripted_policies()[name]))
        # Chosen in hindsight on these very problems, which makes it the hardest fixed reply to beat.
        trials = (
            self.trial(fixed_actor(Reply(text))).model_copy(update={"reply": text})
            for text in self.env.constant_replies(self.problems)
        )
        return max(trials, key=lambda trial: sum(trial.totals))

    def baselines(self) -> dict[str, Trial]:
        return {name: self.scripted_trial(name) for name in self.scripted_names()}

    def totals_with_own_and_swapped_prompts(self, greedy: Actor) -> tuple[list[float], list[float]]:
        """One decision in each state, then the same with each state shown its neighbour's prompt."""
        own = [group.rollouts[0] for group in self._roll_out(greedy, self.states, 1)]
        responses = [rollout.turns[0].response for rollout in own]
        # A greedy reply depends on the prompt alone, so moving the replies moves the prompts.
        moved = iter(responses[1:] + responses[:1])
        swapped = self._roll_out(lambda requests: [next(moved) for _ in requests], self.states, 1)
        return [each.total(self.weights) for each in own], [each.rollouts[0].total(self.weights) for each in swapped]

    def _roll_out(self, actor: Actor, problems: Sequence[Problem], turns: int | None, samples: int = 1) -> list[Group]:
        return collect(self.task, problems, actor, seed=self.settings.seed, samples=samples, horizon=turns)

    def _attempt(self, rollout: Rollout) -> Attempt:
        replies, layers = [turn.response.reply for turn in rollout.turns], rollout.layers
        return Attempt(
            replies=[reply.text for reply in replies],
            finished=all(reply.finished for reply in replies),
            layers={name: layers.get(name) for name in self.weights},
            total=rollout.total(self.weights),
        )

    def _case(self, problem: Problem) -> Case:
        with closing(self.env.replay(problem)) as episode:
            cells = (episode.columns or {}).items()
            columns = {name: "" if value is None else str(value)[:CELL_CHARACTERS] for name, value in cells}
            columns |= {"task": episode.task} if episode.task else {}
            prompt = episode.observe()
            images = [image.thumbnail() for image in images_of(prompt)]
            return Case(
                prompt=prompt_text(prompt), answer=as_text(episode.answer) or None, columns=columns, images=images
            )
