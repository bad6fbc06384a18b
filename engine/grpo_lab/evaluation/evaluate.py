"""The paired evaluation: any models and scripted policies, on the same held-out problems with the same seeds."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Decoding
from grpo_lab.config.validation import check_layers
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import write_text
from grpo_lab.core.fingerprints import model_fingerprint
from grpo_lab.core.redaction import redact
from grpo_lab.core.settings import suggest
from grpo_lab.evaluation.api_model import API_PREFIX, ApiActor, ApiModel
from grpo_lab.evaluation.comparison import (
    ADAPTER_PREFIX,
    FEW_SHOT,
    MODEL_PREFIX,
    OWN_NAMES,
    Comparison,
    Model,
    digest,
    have_equal_weights,
    weights_key,
)
from grpo_lab.evaluation.constants import Script, best_constant, scripts_from
from grpo_lab.evaluation.few_shot import few_shot_for
from grpo_lab.evaluation.figures import answer_scores_of, fairness_notes, main_measure, policy_score
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.labels import Labels, labels_in
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.statistics import Interval, difference, paired_interval, tally
from grpo_lab.evaluation.stored import CASES, history_of, read_trial, rows_folder
from grpo_lab.evaluation.success import success_layer
from grpo_lab.evaluation.trials import Case, Trial, filled_together
from grpo_lab.models.download import download_model
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.collector import Actor
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.choices import ModelChoice
from grpo_lab.runs.lineage import inherited_rows, run_holding, trained_rows
from grpo_lab.runs.run import Run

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


class _Stored(NamedTuple):
    file: str
    trial: Trial


class _Trials:
    """Those on one list of held-out problems. Each is run once, and kept in the run's folder for any comparison."""

    def __init__(self, run: Run, held_out: HeldOut, changes: dict[str, Any]) -> None:
        self.run, self.held_out = run, held_out
        self.key = [changes, [problem.seed for problem in held_out.problems]]

    def cases(self) -> tuple[str, list[Case]]:
        file = rows_folder(self.run) / f"cases-{digest(self.key)}.json"
        if not file.exists():
            write_text(file, CASES.dump_json(self.held_out.cases()).decode())
        return file.name, CASES.validate_json(file.read_bytes())

    def get(self, who: Any, make: Callable[[], Trial]) -> _Stored:
        file = f"trial-{digest([self.key, who])}.json"
        trial = read_trial(self.run, file)
        if trial is None:
            trial = make()
            write_text(rows_folder(self.run) / file, trial.model_dump_json())
        return _Stored(file, trial)

    def scripted(self, name: str) -> _Stored:
        return self.get(name, partial(self.held_out.scripted_trial, name))

    def constant(self, model: Trial | None, cases: list[Case], others: list[Trial]) -> _Stored:
        """The best of the environment's candidates and the judged model's. Each is kept under its own text."""
        held_out = self.held_out
        offered = held_out.env.constant_replies(held_out.problems)
        candidates = [((text,), False) for text in offered]
        own = [(script, True) for script in scripts_from(model, cases, offered)] if model else []
        tried = [self.get(["constant", *each], partial(held_out.constant_trial, *each)) for each in [*candidates, *own]]
        best = best_constant([each.trial for each in tried], others, held_out.weights)
        return next(each for each in tried if each.trial is best)

    def filled(self, stored: dict[str, _Stored]) -> dict[str, _Stored]:
        """What a missing score counts as depends on who is compared, so a trial that has one gets a second file."""
        trials = filled_together([each.trial for each in stored.values()], self.held_out.weights)
        filled = dict(stored)
        for name, trial in zip(stored, trials, strict=True):
            if trial.missing:
                filled[name] = self.get(["filled", trial.model_dump_json()], trial.model_copy)
        return filled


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
        kept = _Trials(self.run, held_out, changes)
        cases_file, cases = kept.cases()

        labels = labels_in(task)
        stored = {}
        for name, model in comparison.models.items():
            model, key = self._pinned(model)
            stored[name] = kept.get(key, partial(self._model_trial, held_out, model, labels))
            self._advance()
        scripts = {name: kept.scripted(name) for name in scripted if name != "constant"}
        if "constant" in scripted:
            others = [each.trial for each in (stored | scripts).values()]
            stored["constant"] = kept.constant(stored[judged].trial if judged in stored else None, cases, others)
        stored = kept.filled(stored | scripts)
        trials = {name: each.trial for name, each in stored.items()}
        success = task.config.eval.success_layer or _guess_success_layer(kept, cases, trials)

        prompt_use = None
        if is_main and comparison.is_standard and task.env.repeatable and not task.env.whole_episodes:
            prompt_use = self._prompt_use(held_out, trials[judged])  # not on episodes, whose openings may look alike
        self._advance()

        answers = {name: answer_scores_of(held_out, trial, labels) for name, trial in trials.items()}
        fields = answers[judged].fields
        paired = task.env.repeatable
        rivals = {name: (trials[judged].totals, trial.totals) for name, trial in trials.items() if name != judged}
        has_origin = {"start", "base"} <= trials.keys()
        return Evaluation(
            step=comparison.step,
            settings=held_out.settings,
            changes=changes if is_main else {},
            paired=paired,
            judged=judged,
            reference=reference,
            policies={name: policy_score(trial, success, answers[name]) for name, trial in trials.items()},
            trained_vs={name: difference(*totals, paired) for name, totals in rivals.items()},
            tallies={name: tally(*totals) for name, totals in rivals.items() if paired},
            start_vs_base=difference(trials["start"].totals, trials["base"].totals, paired) if has_origin else None,
            trained_vs_start_by_layer=_layer_gains(trials[judged], trials[reference], paired),
            prompt_use=prompt_use,
            history=history_of(self.run, comparison.grpo_steps),
            measure=main_measure(held_out, trials, answers, judged, success),
            labels=answers[judged].labels,
            fields=fields.scores if fields else None,
            notes=fairness_notes({name: trials[name] for name in comparison.models}),
            success_layer=success,
            best_step=self.run.best_step(),
            left_out=held_out.left_out,
            cases_file=cases_file,
            trial_files={name: each.file for name, each in stored.items()},
        )

    def _held_out(self, task: Task, config: RunConfig) -> HeldOut:
        episodes = min(config.eval.episodes, self.comparison.most_problems or config.eval.episodes)
        held_out = HeldOut(task, config.eval.model_copy(update={"episodes": episodes}), self._trained_on(task, config))
        if len(held_out.problems) < 2:
            raise InputError("An interval needs two held-out problems, and there are fewer: see env.test_fraction.")
        return held_out

    def _trained_on(self, task: Task, config: RunConfig) -> set[bytes]:
        """Another run, or one that a run continues, may have trained on rows that are held out here."""
        rows: set[bytes] = set()
        if not task.env.identities(task.env.problem("train", 0)):
            return rows
        for model in self.comparison.models.values():
            run = model.run or run_holding(model.trained_weights)
            if run is None:
                continue
            has_this_split = run == self.run and config.env == run.config.env
            rows |= trained_rows(run) if model.trained_weights and not has_this_split else inherited_rows(run)
        return rows

    def _scripted_names(self, held_out: HeldOut, is_main: bool) -> list[str]:
        comparison, offered = self.comparison, held_out.scripted_names()
        if comparison.judged in comparison.models and "constant" not in offered:  # its own replies are candidates
            offered = ["constant", *offered]
        named = [name for name in comparison.names if name not in comparison.models]
        for name in named:
            if name not in offered and (is_main or name in (comparison.judged, comparison.reference)):
                known = [*OWN_NAMES, FEW_SHOT, *offered]
                raise InputError(
                    f"The task has no policy {redact(name)!r}. {suggest(name, known)} A step's number, a run's id, "
                    f"{ADAPTER_PREFIX}owner/name, {MODEL_PREFIX}owner/name and {API_PREFIX}NAME@URL work too."
                )
        return [name for name in offered if name in ("constant", *named) or (is_main and not comparison.against)]

    def _pinned(self, model: Model) -> tuple[Model, Any]:
        """With the key of its trial. Equal weights share one, and so are run once."""
        if model.run:
            equal = (other for other in self.comparison.models.values() if have_equal_weights(other, model))
            return model, weights_key(next(equal, model))
        if isinstance(model.choice, ApiModel) or model.choice.adapter:  # it may have changed under its name
            return model, secrets.token_hex()
        folder = Path(model.choice.model)
        if not folder.is_absolute():
            folder = download_model(model.choice.model, lambda *_: None).folder
        pinned = model._replace(choice=model.choice._replace(model=str(folder)))
        return pinned, [model.few_shot, model_fingerprint(folder)]

    def _prompt_use(self, held_out: HeldOut, judged: Trial) -> Interval:
        if held_out.settings.greedy and not held_out.whole_episodes:
            greedy = held_out.responses_in(judged)
        else:
            greedy = self._actor(held_out.task, self.comparison.models[self.comparison.judged], greedy=True)
        return paired_interval(*held_out.totals_with_own_and_swapped_prompts(greedy))

    def _model_trial(self, held_out: HeldOut, model: Model, labels: Labels | None) -> Trial:
        task, greedy = held_out.task, held_out.settings.greedy
        if not (model.few_shot or isinstance(model.choice, ApiModel)):
            return held_out.raw_trial(self._actor(task, model, greedy))

        decoding, few_shot, notes = Decoding.of(task.config.sampling, greedy), None, []
        policy = None if isinstance(model.choice, ApiModel) else self._policy(task, model)
        if model.few_shot:
            few_shot = few_shot_for(held_out, labels, policy.encoder if policy else task.encoder, policy is not None)
            decoding = few_shot.decoding(decoding)
            listed = "the list of labels and " if few_shot.label_list else ""
            notes.append(f"has {listed}{len(few_shot.examples):,} training examples in its prompt")
        if policy:
            actor = model_actor(policy, decoding)
        else:
            assert isinstance(model.choice, ApiModel)
            actor = ApiActor(model.choice, task, decoding, lambda: self.on_progress(self.done, self.passes))
        trial = held_out.raw_trial(few_shot.actor(actor) if few_shot else actor)
        if isinstance(actor, ApiActor) and "temperature" in actor.refused:
            notes.append("takes no temperature, and so decoded in its own way")
        return trial.model_copy(update={"note": ", and ".join(notes) or None})

    def _actor(self, task: Task, model: Model, greedy: bool) -> Actor:
        return model_actor(self._policy(task, model), Decoding.of(task.config.sampling, greedy))

    def _policy(self, task: Task, model: Model) -> Policy:
        assert isinstance(model.choice, ModelChoice)
        return self.load(model.choice).with_template(task.config.env.template_arguments)

    def _advance(self) -> None:
        self.done += 1
        self.on_progress(self.done, self.passes)


def _guess_success_layer(kept: _Trials, cases: list[Case], trials: dict[str, Trial]) -> str | None:
    held_out, oracle = kept.held_out, trials.get("oracle")
    if oracle is None and "oracle" in held_out.env.scripted_policies():
        oracle = filled_together([kept.scripted("oracle").trial, *trials.values()], held_out.weights)[0]

    def play(scripts: Sequence[Script]) -> Trial:
        return kept.get(["scripts", scripts], partial(held_out.trial_of_scripts, scripts)).trial

    return success_layer(held_out.task, cases, trials.values(), oracle, play)


def _layer_gains(after: Trial, before: Trial, paired: bool) -> dict[str, Interval]:
    differences = {}
    for name, scores in after.layers.items():
        pairs = [(a, b) for a, b in zip(scores, before.layers[name], strict=True) if a is not None and b is not None]
        if len(pairs) > 1:
            differences[name] = difference([a for a, _ in pairs], [b for _, b in pairs], paired)
    return differences
