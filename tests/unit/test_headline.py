"""What the verdict says first, for each way that a run can go."""

import pytest
from scipy.stats import binomtest

from grpo_lab.config.sections import Eval
from grpo_lab.evaluation.headline import History
from grpo_lab.evaluation.measure import measure_of
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.statistics import share_interval
from grpo_lab.evaluation.trials import PolicyScore


def result(supervised=0, adapter=False, steps=None, kind="success", unit="rows", **right):
    """Each policy gets so many of 300 right. The judged one is the recommended if there is one."""
    right = right | {"constant": right.get("constant", 15)}
    values = {name: [1.0] * count + [0.0] * (300 - count) for name, count in right.items()}
    judged = "recommended" if "recommended" in right else "trained"
    steps = {"start": 0, "trained": 40} | (steps or {})
    measure = measure_of(kind, values, judged, unit, paired=True)
    return Evaluation(
        step=steps["trained"],
        settings=Eval(episodes=300, greedy=True, mode="decisions"),
        judged=judged,
        reference="start" if steps[judged] else "base",
        policies={name: PolicyScore(mean=count / 300, layers={}, figures={}) for name, count in right.items()},
        trained_vs=measure.judged_vs,
        start_vs_base=measure.start_vs_base,
        trained_vs_start_by_layer={},
        prompt_use=None,
        history=History(from_adapter=adapter, supervised_steps=supervised, grpo_steps=steps),
        measure=measure,
    )


CASES = {
    "97% right on 300 held-out rows, up from 0%. Supervised tuning did this; GRPO added nothing measurable.": (
        result(120, base=0, start=290, trained=291),
        True,
    ),
    "90% right on 300 held-out rows, up from 0%. Supervised tuning raised it from 0% to 50%; "
    "GRPO raised it from 50% to 90%.": (result(120, base=0, start=150, trained=270), True),
    "50% right on 300 held-out rows, up from 0%. Supervised tuning raised it from 0% to 90%; "
    "GRPO lowered it from 90% to 50%.": (result(120, base=0, start=270, trained=150), True),
    "99.7% right on 300 held-out rows, up from 0%. Supervised tuning did this; the run had no GRPO steps.": (
        result(120, steps={"trained": 0}, base=0, start=299, trained=299),
        True,
    ),
    "80% success on 300 held-out episodes, up from 10%. GRPO did this; the run had no supervised tuning.": (
        result(unit="episodes", base=30, start=30, trained=240),
        True,
    ),
    "80% right on 300 held-out rows, with no measurable change from 80% for the adapter that it started from. "
    "GRPO added nothing measurable; the run had no supervised tuning.": (
        result(adapter=True, base=0, start=240, trained=240),
        False,
    ),
    "80% right on 300 held-out rows, up from 0%. The starting adapter with supervised tuning did this; "
    "GRPO added nothing measurable.": (result(9, adapter=True, base=0, start=240, trained=240), True),
    "Mean reward of 0.200 on 300 held-out problems, down from 0.500. GRPO made it worse; "
    "the run had no supervised tuning.": (
        result(kind="reward", unit="problems", base=150, start=150, trained=60),
        False,
    ),
    "75% right on 300 held-out rows, up from 0%. GRPO did this; the run had no supervised tuning. "
    "It is not measurably better than giving one reply to everything, which gets 75%.": (
        result(base=0, start=0, trained=225, constant=225),
        False,
    ),
    "52.7% right on 300 held-out rows, up from 50%. "
    "Neither supervised tuning nor GRPO made a measurable difference alone.": (
        result(5, base=150, start=154, trained=158),
        True,
    ),
    "90% right on 300 held-out rows, up from 0%. Supervised tuning did this. The recommended checkpoint is the one "
    "from before GRPO, as no GRPO checkpoint beat it on validation. The last GRPO step, 40, gets 80% here, which is "
    "worse.": (result(120, steps={"recommended": 0}, base=0, start=270, recommended=270, trained=240), True),
    "50% right on 300 held-out rows, with no measurable change from 50%. The recommended checkpoint is the base model "
    "itself, as no GRPO checkpoint beat it on validation. The last GRPO step, 40, gets 60% here, which is better.": (
        result(steps={"recommended": 0}, base=150, start=150, recommended=150, trained=180),
        False,
    ),
}


@pytest.mark.parametrize("said", CASES, ids=range(len(CASES)))
def test_the_verdict_opens_with_the_figure_and_who_earned_it(said):
    evaluation, improved = CASES[said]
    assert (evaluation.headline(), evaluation.improved) == (said, improved)
    assert evaluation.verdict().startswith(f"{said} In reward, with greedy decoding, the model is ")


def test_the_credit_for_a_last_step_that_is_not_recommended_has_its_sign():
    evaluation = result(120, steps={"recommended": 0}, base=0, start=270, recommended=270, trained=240)
    _, supervised, grpo = evaluation.credits_table()
    assert supervised[1].startswith("+90.0 points") and grpo[1].startswith("-10.0 points")


def test_a_regression_on_another_task_is_named_and_is_no_improvement():
    evaluation = result(base=30, start=30, trained=240)
    evaluation.other_tasks = {"sums": result(base=150, start=150, trained=60)}
    assert "but it is worse on sums" in evaluation.verdict() and not evaluation.improved


@pytest.mark.parametrize("right", [0, 7, 50])
def test_a_success_rates_interval_is_wilsons(right):
    interval = share_interval([1] * right + [0] * (50 - right))
    assert (interval.low, interval.high) == pytest.approx(binomtest(right, 50).proportion_ci(method="wilson"), abs=1e-6)
