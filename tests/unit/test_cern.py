"""CERN's statistics, in seeded worlds, and what its layers pay for."""

import math
from statistics import fmean, stdev

import numpy as np
import pytest
from scipy.stats import kstest, norm

from grpo_lab.core.messages import Reply
from grpo_lab.envs.cern import statistics
from grpo_lab.envs.cern.actions import act, parse
from grpo_lab.envs.cern.environment import Cern
from grpo_lab.envs.cern.episode import Search
from grpo_lab.envs.cern.lab import Lab, perform
from grpo_lab.envs.cern.world import TRIGGER_FOR, make_world


def analysed(world, *skipped, luminosity=100):
    channel, lab = world.particle.channel if world.particle else world.hinted[0], Lab(world)
    for reply in (
        *(act("set_beam", energy=13), act("set_trigger", trigger=TRIGGER_FOR[channel])),
        *(act("collect", luminosity=luminosity), act("calibrate"), act("reconstruct")),
        act("select_channel", channel=channel),
        *map(act, ("histogram", "subtract_background", "estimate_systematics", "scan")),
    ):
        lab = lab if parse(reply).name in skipped else perform(lab, parse(reply))
    return lab


def fitted(lab):
    lab = perform(lab, parse(act("fit", mass=lab.scans[lab.channel].mass)))
    return perform(lab, parse(act("test_significance")))


def weak_worlds(count, empty):
    return [world for seed in range(count) if ((world := make_world(seed, "weak", "medium")).particle is None) == empty]


@pytest.fixture(scope="module")
def empty_labs():
    return [analysed(world) for world in weak_worlds(8000, empty=True)]


def test_in_empty_worlds_the_local_significance_is_a_standard_normal(empty_labs):
    assert len(empty_labs) == pytest.approx(2000, rel=0.06)
    for window in (5, 30, 52):
        local = [statistics.significances(*lab.spectrum(lab.channel))[window] for lab in empty_labs]
        assert kstest(local, norm.cdf).pvalue > 0.01


def test_the_look_elsewhere_correction_holds_false_alarms_to_their_rate(empty_labs):
    scans = [lab.scans[lab.channel] for lab in empty_labs]
    assert fmean(scan.local > norm.isf(0.05) for scan in scans) > 0.7
    assert 0.025 < fmean(scan.overall > norm.isf(0.05) for scan in scans) < 0.06


def test_the_significance_is_the_formulas():
    s, b = 30, 90
    local = statistics.significances(np.full(3, (s + b) / 3), np.full(3, b / 3))
    assert local.item() == pytest.approx(math.sqrt(2 * ((s + b) * math.log(1 + s / b) - s)))


@pytest.mark.parametrize("scenario", ["diphoton", "boson125", "dilepton"])
def test_the_fitted_mass_is_unbiased_after_calibration_and_its_errors_cover(scenario):
    def pulls(*skipped):
        labs = (fitted(analysed(make_world(seed, scenario, "hard"), *skipped)) for seed in range(600))
        return [(lab.mass[0] - lab.world.particle.mass) / lab.mass[1] for lab in labs]

    calibrated = pulls()
    assert abs(fmean(calibrated)) < 0.12 and 0.9 < stdev(calibrated) < 1.1
    assert 0.63 < fmean(abs(pull) < 1 for pull in calibrated) < 0.73
    assert fmean(abs(pull) < 1 for pull in pulls("calibrate")) < 0.2


def test_the_measured_spin_is_right_as_often_as_it_says():
    labs = [fitted(analysed(make_world(seed, "dilepton", "hard"))) for seed in range(400)]
    right = fmean(lab.spin_chances.argmax() == lab.world.particle.spin for lab in labs)
    assert 0.6 < right == pytest.approx(fmean(lab.spin_chances.max() for lab in labs), abs=0.06)


def conclude(lab, name, **values):
    return Search(lab, detailed=False).step(Reply(act(name, confidence=0.9, **values))).layers


def claim(lab, **changes):
    particle = lab.world.particle
    return conclude(
        lab, "claim", **{"mass": particle.mass, "channel": particle.channel, "spin": particle.spin} | changes
    )


def test_a_discovery_is_paid_only_on_a_measured_five_sigma():
    world = make_world(1, "dilepton", "easy")
    proven = fitted(analysed(world))
    assert claim(proven) == pytest.approx(
        {"format": 1, "progress": 0, "discovery": 1, "calibration": -0.01, "budget": 0.44}
    )
    assert claim(proven, spin=0)["discovery"] == pytest.approx(0.8)
    assert claim(proven, mass=world.particle.mass * 1.1)["discovery"] == -1
    more_data = perform(proven, parse(act("collect", luminosity=10)))  # which voids the test
    for unproven in (Lab(world), analysed(world), fitted(analysed(world, luminosity=10)), more_data):
        assert (claim(unproven)["discovery"], claim(unproven)["budget"]) == (-0.5, 0)


def test_a_decoy_fakes_five_sigma_until_systematics_are_estimated_and_a_null_needs_evidence():
    world = weak_worlds(20, empty=True)[0]
    fooled = fitted(analysed(world, "estimate_systematics"))
    assert fooled.significance > 5
    assert conclude(fooled, "claim", mass=fooled.mass[0], channel=fooled.channel, spin=0)["discovery"] == -1
    nulls = [
        conclude(lab, "report_null")["discovery"] for lab in (analysed(world), analysed(world, luminosity=10), fooled)
    ]
    assert nulls == [1, -0.5, -0.5]


def test_the_prompt_the_picture_and_the_form_give_no_hidden_state_away():
    world = make_world(0, "diphoton", "hard")
    searches = [Search(Lab(each), True) for each in (world, world._replace(particle=None, mass_bias=0.0, decoy=20.0))]
    first, second = ((each.observe(), each.picture(reveal=False), each.moves()) for each in searches)
    assert first == second


def test_progress_pays_once_and_refusals_cost():
    search = Cern(Cern.Options(name="cern")).reset(0)
    beam = act("set_beam", energy=13)
    replies = [
        act("scan"),
        beam,
        beam,
        act("set_beam", energy=8),
        "{}",
        '{"Action": 1}',
        '{"action": "Set trigger", "parameters": {"trigger": "JET"}}',
    ]
    assert [search.step(Reply(text)).layers["progress"] for text in replies] == [-1, 1, -1, 0, -1, -1, 1]
    assert search.lab.credits == 97
