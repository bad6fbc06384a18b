"""The paired evaluation: any models and scripted policies, on the same held-out problems with the same luck."""

import secrets
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path

from engine.config import RunConfig
from engine.errors import InputError
from engine.evaluation.comparison import ADAPTER_PREFIX, Comparison, Model, digest, weights_key
from engine.evaluation.held_out import HeldOut
from engine.evaluation.result import Evaluation
from engine.evaluation.statistics import Interval, difference, paired_interval, tally
from engine.evaluation.stored import CASES, read_trial, rows_folder
from engine.evaluation.trials import Trial
from engine.models.decoding import Decoding
from engine.models.policy import Policy
from engine.rewards.registry import BUILT_IN
from engine.rollouts.collector import Actor
from engine.rollouts.model_actor import model_actor
from engine.runs.choices import ModelChoice
from engine.runs.files import write_text
from engine.settings import suggest
from engine.settling import check_layers
from engine.task import Task

Loader = Callable[[ModelChoice], Policy]


def evaluate(
    comparison: Comparison, load: Loader, on_progress: Callable[[int, int], object], task: Task | None = None
) -> Evaluation:
    """Keeps the result in the run's folder. `task` is the comparison's own, if it is already prepared."""
    others = comparison.task_configs()
    evaluator = _Evaluator(comparison, load, on_progress, 1 + len(others))
    with nullcontext(task) if task else closing(Task(comparison.config)) as own:
        evaluation = evaluator.on_task(own if task else own.prepare(), comparison.config)
    for name, config in others.items():
        with closing(Task(config)) as other:
            evaluation.other_tasks[name] = evaluator.on_task(other.prepare(), config)
    write_text(comparison.result_file, evaluation.model_dump_json(indent=2))
    return evaluation


class _Evaluator:
    def __init__(self, comparison: Comparison, load: Loader, on_progress: Callable[[int, int], object], tasks: int):
        self.comparison, self.run, self.load, self.on_progress = comparison, comparison.run, load, on_progress
        self.done, self.passes = 0, tasks * (len(comparison.models) + 1)
        on_progress(0, self.passes)

    def on_task(self, task: Task, config: RunConfig) -> Evaluation:
        comparison, judged, reference = self.comparison, self.comparison.judged, self.comparison.reference
        check_layers(task.config)
        held_out = self._held_out(task, config)
        is_main = config is comparison.config
        scripted = self._scripted_names(held_out, is_main)
        changes = comparison.changes_in(config)
        problems = [changes, [problem.seed for problem in held_out.problems]]
        cases_file = f"cases-{digest(problems)}.json"
        if not (rows_folder(self.run) / cases_file).exists():
            write_text(rows_folder(self.run) / cases_file, CASES.dump_json(held_out.cases()).decode())

        files, trials = {}, {}
        for name in [*comparison.models, *scripted]:
            model = comparison.models.get(name)
            # An adapter from elsewhere may have changed under its name.
            who = name if model is None else weights_key(model) if model.run else secrets.token_hex()
            files[name] = f"trial-{digest([problems, who])}.json"
            trials[name] = read_trial(self.run, files[name]) or self._new_trial(held_out, name, files[name])
            self._advance(model is not None)
        prompt_use = None
        if is_main and comparison.is_standard and task.env.repeatable and not task.env.whole_episodes:
            greedy = self._actor(task, comparison.models[judged], greedy=True)  # an episode's openings may look alike
            prompt_use = paired_interval(*held_out.totals_with_own_and_swapped_prompts(greedy))
        self._advance(True)

        paired, success = task.env.repeatable, _success_layer(task, trials)
        rivals = {name: (trials[judged].totals, trial.totals) for name, trial in trials.items() if name != judged}
        has_origin = {"start", "base"} <= trials.keys()
        return Evaluation(
            step=comparison.step,
            settings=held_out.settings,
            changes=changes if is_main else {},
            paired=paired,
            judged=judged,
            reference=reference,
            policies={
                name: trial.score.model_copy(update={"pass_at": trial.pass_at(success) if success else {}})
                for name, trial in trials.items()
            },
            trained_vs={name: difference(*totals, paired) for name, totals in rivals.items()},
            tallies={name: tally(*totals) for name, totals in rivals.items() if paired},
            start_vs_base=difference(trials["start"].totals, trials["base"].totals, paired) if has_origin else None,
            trained_vs_start_by_layer=_layer_gains(trials[judged], trials[reference], paired),
            prompt_use=prompt_use,
            success_layer=success,
            best_step=self.run.best_step(),
            left_out=held_out.left_out,
            cases_file=cases_file,
            trial_files=files,
        )

    def _held_out(self, task: Task, config: RunConfig) -> HeldOut:
        episodes = min(config.eval.episodes, self.comparison.most_problems or config.eval.episodes)
        held_out = HeldOut(task, config.eval.model_copy(update={"episodes": episodes}), self._trained_on(task, config))
        if len(held_out.problems) < 2:
            cause = "the models trained on the rest" if held_out.left_out else "see env.test_fraction"
            raise InputError(f"An interval needs two held-out problems, and there are fewer: {cause}.")
        return held_out

    def _trained_on(self, task: Task, config: RunConfig) -> set[str]:
        """A run that split its data another way may have trained on rows that are held out here."""
        identities: set[str] = set()
        runs = {model.run for model in self.comparison.models.values() if model.run and model.trained_weights}
        for run in runs:
            if run.config.env != config.env and run.config.env.name == config.env.name and _has_identities(task):
                with closing(Task(run.config)) as own:
                    env = own.prepare().env
                    identities.update(*(env.identities(env.problem("train", row)) for row in range(env.train_size)))
        return identities

    def _scripted_names(self, held_out: HeldOut, is_main: bool) -> list[str]:
        comparison, offered = self.comparison, held_out.scripted_names()
        named = [name for name in comparison.names if name not in comparison.models]
        for name in named:
            if name not in offered and (is_main or name in (comparison.judged, comparison.reference)):
                known = ["base", "start", "trained", "best", *offered]
                raise InputError(
                    f"The task has no policy {name!r}. {suggest(name, known)} A step's number, a run's id and "
                    f"{ADAPTER_PREFIX}owner/name work too."
                )
        return [name for name in offered if name in ("constant", *named) or (is_main and not comparison.against)]

    def _new_trial(self, held_out: HeldOut, name: str, file: str) -> Trial:
        model, task = self.comparison.models.get(name), held_out.task
        greedy = held_out.settings.greedy
        trial = held_out.trial(self._actor(task, model, greedy)) if model else held_out.scripted_trial(name)
        write_text(Path(rows_folder(self.run), file), trial.model_dump_json())
        return trial

    def _actor(self, task: Task, model: Model, greedy: bool) -> Actor:
        policy = self.load(model.choice).with_template(task.config.env.template_arguments)
        return model_actor(policy, Decoding.of(task.config.sampling, greedy))

    def _advance(self, is_pass: bool) -> None:
        self.done += is_pass
        self.on_progress(self.done, self.passes)


def _has_identities(task: Task) -> bool:
    return bool(task.env.identities(task.env.problem("train", 0)))


def _success_layer(task: Task, trials: dict[str, Trial]) -> str | None:
    """The heaviest built-in layer that checks answers, or else the heaviest layer if it only ever gave 0 or 1."""
    by_weight = sorted(task.weights, key=lambda name: -task.weights[name])
    checks = [name for name in by_weight if name in task.scorer.built_in and BUILT_IN[name].needs_answer]
    attempts = (each for trial in trials.values() for samples in trial.attempts for each in samples)
    is_binary = all(each.layers[by_weight[0]] in (0, 1, None) for each in attempts)
    return task.config.eval.success_layer or next(iter(checks), by_weight[0] if is_binary else None)


def _layer_gains(after: Trial, before: Trial, paired: bool) -> dict[str, Interval]:
    gains = {}
    for name, scores in after.layers.items():
        pairs = [(a, b) for a, b in zip(scores, before.layers[name], strict=True) if a is not None and b is not None]
        if len(pairs) > 1:
            gains[name] = difference([a for a, _ in pairs], [b for _, b in pairs], paired)
    return gains
