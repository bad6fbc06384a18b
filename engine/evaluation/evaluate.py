"""The paired evaluation: base, start, trained and the scripted policies on the same held-out problems."""

from collections.abc import Callable

from engine.errors import InputError
from engine.evaluation.held_out import HeldOut, Trial
from engine.evaluation.result import Evaluation, result_file
from engine.evaluation.statistics import Interval, paired_interval, unpaired_interval
from engine.models.adapters import with_adapter
from engine.models.decoding import Decoding
from engine.models.policy import Policy
from engine.rollouts.model_actor import model_actor
from engine.runs.files import write_text
from engine.runs.run import Run

PASSES = 4  # base, start, trained, and trained once more with greedy decoding


def evaluate(run: Run, held_out: HeldOut, base: Policy, on_progress: Callable[[int, int], object]) -> Evaluation:
    """Evaluate the run's latest checkpoint and keep the result in its folder."""
    on_progress(0, PASSES)
    step, checkpoint = run.latest_checkpoint()
    config = held_out.task.config
    base = base.with_template(config.env.template_arguments)
    if len(held_out.problems) < 2:
        raise InputError("Only one row is held out, and an interval needs two. Add rows, or raise env.test_fraction.")
    decoding = Decoding.of(config.sampling, config.eval.greedy)
    trained = with_adapter(base, checkpoint)

    trials = {"base": held_out.trial(model_actor(base, decoding))}
    on_progress(1, PASSES)
    if config.adapter or config.warm_start.steps:
        trials["start"] = held_out.trial(model_actor(with_adapter(base, run.start_adapter), decoding))
    else:
        trials["start"] = trials["base"]
    on_progress(2, PASSES)
    trials["trained"] = held_out.trial(model_actor(trained, decoding))
    on_progress(3, PASSES)
    prompt_use = None
    if held_out.env.repeatable and not held_out.env.whole_episodes:  # whose openings may all look alike
        greedy = model_actor(trained, Decoding.of(config.sampling, greedy=True))
        prompt_use = paired_interval(*held_out.totals_with_own_and_swapped_prompts(greedy))
    interval = paired_interval if held_out.env.repeatable else unpaired_interval
    trials |= held_out.baselines()

    evaluation = Evaluation(
        step=step,
        settings=held_out.settings,
        paired=held_out.env.repeatable,
        policies={name: trial.score for name, trial in trials.items()},
        trained_vs={
            name: interval(trials["trained"].totals, trial.totals)
            for name, trial in trials.items()
            if name != "trained"
        },
        start_vs_base=interval(trials["start"].totals, trials["base"].totals),
        trained_vs_start_by_layer=_layer_gains(trials["trained"], trials["start"], interval),
        prompt_use=prompt_use,
    )
    write_text(result_file(run, config, step), evaluation.model_dump_json(indent=2))
    on_progress(PASSES, PASSES)
    return evaluation


def _layer_gains(after: Trial, before: Trial, interval: Callable[..., Interval]) -> dict[str, Interval]:
    gains = {}
    for name, scores in after.layers.items():
        pairs = [(a, b) for a, b in zip(scores, before.layers[name], strict=True) if a is not None and b is not None]
        if len(pairs) > 1:
            gains[name] = interval(*zip(*pairs, strict=True))
    return gains
