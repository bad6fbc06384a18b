"""Running any policy on the held-out problems, and the scripted baselines."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import closing
from functools import cached_property
from itertools import count, islice, pairwise
from statistics import fmean

from grpo_lab.config.sections import Eval
from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply, Scores, as_text, images_of, prompt_text
from grpo_lab.envs.contract import Problem, Split
from grpo_lab.evaluation.constants import Script, best_constant
from grpo_lab.evaluation.trials import Attempt, Case, ScoresSeen, Trial, filled_together
from grpo_lab.rewards.sample import Sample
from grpo_lab.rollouts.collector import Actor, Group, Request, Response, Rollout, collect, fixed_actor, scripted_actor
from grpo_lab.rollouts.records import observation
from grpo_lab.rollouts.task import Span, Task
from grpo_lab.runs.lineage import recorded_for, row_hashes

CELL_CHARACTERS = 200
OBSERVATION_CHARACTERS = 2000
PLAIN_REPLY = Reply("1")


def evaluation_size(task: Task) -> int:
    """Problems in the evaluation that ends a run; 0 if it has none."""
    return usable_size(task, task.config.eval.split, task.config.eval.episodes)


def usable_size(task: Task, split: Split, most: int) -> int:
    """Held-out problems that no ancestor of the run trained on, up to `most`; 0 if too few for an interval."""
    available, trained_on = task.env.held_out_size(split), recorded_for(task.config)
    if trained_on and available:
        available = sum(not row_hashes(task.env, problem) & trained_on for problem in _offered(task, split))
    size = most if available is None else min(available, most)
    return size if size > 1 else 0


def _offered(task: Task, split: Split) -> Iterator[Problem]:
    return (task.env.problem(split, index) for index in islice(count(), task.env.held_out_size(split)))


class HeldOut:
    def __init__(self, task: Task, settings: Eval, trained_on: Set[bytes] | None = None) -> None:
        """A problem is left out if one of its hashes is in `trained_on`, which by default is the run's ancestors'."""
        if not settings.episodes:
            raise InputError("eval.episodes: is 0, so there are no held-out problems. Add --set eval.episodes=200.")
        self.task, self.env, self.weights = task, task.env, task.weights
        available = self.env.held_out_size(settings.split)
        if available == 0:
            remedy = "Add rows, or raise env.test_fraction"
            if hasattr(task.config.env, "hold_out"):
                remedy = "Give the environment more problems, and keep env.hold_out on"
            raise InputError(f"eval.split: no row is held out for {settings.split}. {remedy}.")
        if trained_on is None:
            trained_on = recorded_for(task.config)
        self.seen = ScoresSeen()
        self.has_probed = False
        self.states: list[Problem] = []
        self.left_out = 0
        for state in _offered(task, settings.split):
            if trained_on and row_hashes(self.env, state) & trained_on:
                self.left_out += 1
                continue
            self.states.append(state)
            if len(self.states) == settings.episodes:
                break
        if self.left_out and len(self.states) < 2:
            raise InputError(
                f"An interval needs two held-out problems ({settings.split} split), and there are fewer: the models, "
                "or runs that they continue, trained on the rest. Add new rows."
            )
        self.whole_episodes = task.trains_on_episodes() if settings.mode == "auto" else settings.mode == "episodes"
        mode = "episodes" if self.whole_episodes else "decisions"
        self.settings = settings.model_copy(update={"episodes": len(self.states), "mode": mode})
        self.problems = [Problem(state.seed) for state in self.states] if self.whole_episodes else self.states

    def cases(self) -> list[Case]:
        if not self.env.repeatable:  # no two policies met the same one
            return [Case(prompt="", answer=None, columns={})] * len(self.problems)
        return [self._case(problem) for problem in self.problems]

    @cached_property
    def questions(self) -> list[Sample]:
        """Each problem as the layers see it, before any reply."""
        questions = []
        for problem in self.problems:
            with closing(self.env.replay(problem)) as episode:
                prompt = episode.observe()
                tools = self.task.tools_of(prompt)
                questions.append(Sample(prompt, Reply(""), answer=episode.answer, choices=episode.choices, tools=tools))
        return questions

    def samples_of(self, trial: Trial) -> list[list[Sample]]:
        """A trial of single turns, as the layers saw it."""
        samples = []
        for question, attempts in zip(self.questions, trial.attempts, strict=True):
            own = []
            for attempt in attempts:
                reply = Reply(attempt.replies[0], finished=attempt.finished)
                own.append(question._replace(reply=reply, parsed_reply=self.task.parse(reply, question.prompt)))
            samples.append(own)
        return samples

    def trial(self, actor: Actor) -> Trial:
        """Its missing scores are filled in from all that has been tried on these problems, as at earlier steps."""
        trial = self.raw_trial(actor)
        self.seen.add_trial(trial)
        self._probe_if_unscored([attempt.layers for samples in trial.attempts for attempt in samples])
        return self.seen.fill(trial, self.weights)

    def lesson_reward(self, actor: Actor, weights: Mapping[str, float], span: Span) -> float:
        """The mean reward as a curriculum's stage measures it."""
        problems = [span.start_of(state) for state in self.states]
        groups = collect(self.task, problems, actor, seed=self.settings.seed, **span._asdict())
        scores = [group.rollouts[0].layers for group in groups]
        self._probe_if_unscored(scores)
        return fmean(total for (total,) in self.seen.totals([[each] for each in scores], weights))

    def raw_trial(self, actor: Actor) -> Trial:
        """With nothing filled in, so that it can be stored and compared with any other."""
        groups = self._roll_out(actor, self.problems, None if self.whole_episodes else 1, self.settings.samples)
        outcomes, attempts, outgrown = [], [], 0
        for group in groups:
            attempts.append([self._attempt(rollout) for rollout in group.rollouts])
            for rollout in group.rollouts:
                outcomes += [turn.outcome for turn in rollout.turns]
                outgrown += rollout.outgrew_context
        figures = dict(self.env.figures(outcomes))
        if outgrown:
            figures["episodes_that_outgrew_the_context"] = outgrown
        return Trial(attempts=attempts, figures=figures)

    def scripted_names(self) -> list[str]:
        return [*(["constant"] if self.env.constant_replies(self.problems) else []), *self.env.scripted_policies()]

    def scripted_trial(self, name: str) -> Trial:
        """With nothing filled in."""
        if name != "constant":
            return self.raw_trial(scripted_actor(self.env.scripted_policies()[name]))
        return best_constant(self._constant_trials(), [], self.weights)

    def constant_trial(self, script: Script, is_a_models: bool = False) -> Trial:
        replies = [Reply(text) for text in script]
        if is_a_models:  # a layer that pays by length must see the length that the model was paid for
            replies = [Reply(text, len(self.task.encoder.encode_reply(text))) for text in script]
        trial = self.raw_trial(_reading_from([replies] * len(self.problems)))
        return trial.model_copy(update={"reply": " → ".join(script)})

    def trial_of_scripts(self, scripts: Sequence[Script]) -> Trial:
        """One for each problem."""
        return self.raw_trial(_reading_from([[Reply(text) for text in script] for script in scripts]))

    def baselines(self) -> dict[str, Trial]:
        trials = {name: self.scripted_trial(name) for name in self.env.scripted_policies()}
        constants = self._constant_trials()
        if constants:
            trials = {"constant": best_constant(constants, list(trials.values()), self.weights)} | trials
        return dict(zip(trials, filled_together(list(trials.values()), self.weights), strict=True))

    def responses_in(self, trial: Trial) -> Actor:
        """Gives a model's first replies again, without the model."""
        scripts = []
        for first, *_ in trial.attempts:
            text = first.replies[0]
            scripts.append([Reply(text, len(self.task.encoder.encode_reply(text)), first.finished)])
        return _reading_from(scripts)

    def totals_with_own_and_swapped_prompts(self, greedy: Actor) -> tuple[list[float], list[float]]:
        """One decision in each state, then the same with each state shown its neighbour's prompt."""
        own = [group.rollouts[0] for group in self._roll_out(greedy, self.states, 1)]
        responses = [rollout.turns[0].response for rollout in own]
        # A greedy reply depends on the prompt alone, so moving the replies moves the prompts.
        moved = iter(responses[1:] + responses[:1])
        swapped = self._roll_out(lambda requests: [next(moved) for _ in requests], self.states, 1)
        pairs = [[each.layers, group.rollouts[0].layers] for each, group in zip(own, swapped, strict=True)]
        totals = ScoresSeen().totals(pairs, self.weights)
        return [first for first, _ in totals], [second for _, second in totals]

    def _constant_trials(self) -> list[Trial]:
        return [self.constant_trial((text,)) for text in self.env.constant_replies(self.problems)]

    def _probe_if_unscored(self, scores: Sequence[Scores]) -> None:
        """One policy alone cannot show whether a layer skipped the problem or its reply, so scripts are tried once."""
        own_layers = self.weights.keys() - self.task.scorer.built_in.keys()
        if self.has_probed or all(each.get(name) is not None for each in scores for name in own_layers):
            return
        self.has_probed = True
        policies = self.env.scripted_policies()
        actors = [scripted_actor(policies[name]) for name in ("oracle", "random") if name in policies]
        for actor in actors or [fixed_actor(PLAIN_REPLY)]:
            self.seen.add_trial(self.raw_trial(actor))

    def _roll_out(self, actor: Actor, problems: Sequence[Problem], turns: int | None, samples: int = 1) -> list[Group]:
        return collect(self.task, problems, actor, seed=self.settings.seed, samples=samples, horizon=turns)

    def _attempt(self, rollout: Rollout) -> Attempt:
        replies, layers = [turn.response.reply for turn in rollout.turns], rollout.layers
        return Attempt(
            replies=[reply.text for reply in replies],
            observations=[_shortened(observation(turn, earlier)) for earlier, turn in pairwise(rollout.turns)],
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


def _shortened(text: str) -> str:
    half = OBSERVATION_CHARACTERS // 2
    return text if len(text) <= OBSERVATION_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _reading_from(scripts: Sequence[Sequence[Reply]]) -> Actor:
    """Says each problem's replies in order, whatever it is shown, and then repeats the last."""

    def respond(request: Request) -> Response:
        script = scripts[request.group]
        return Response(script[min(len(request.earlier), len(script) - 1)])

    return lambda requests: [respond(request) for request in requests]
