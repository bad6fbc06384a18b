"""CERN: find a particle, or show that there is none, on a budget."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from grpo_lab.core.settings import setting
from grpo_lab.envs.cern.actions import ACTIONS, act
from grpo_lab.envs.cern.episode import Search
from grpo_lab.envs.cern.lab import MAX_STEPS, Lab
from grpo_lab.envs.cern.policies import POLICIES
from grpo_lab.envs.cern.world import CHANNELS, LEVELS, make_world
from grpo_lab.envs.contract import Layer, Outcome, Problem, ScriptedPolicy
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.simulator import Simulator


class CernOptions(EnvOptions):
    scenario: Literal["mixed", "diphoton", "boson125", "dilepton", "weak"] = setting(
        "mixed", "Scenario", "Weak has a decoy bump, and a quarter of its worlds are empty."
    )
    difficulty: Literal["mixed", "easy", "medium", "hard"] = setting(
        "mixed", "Difficulty", "Harder has fainter signals, a worse mass scale and a vaguer theory."
    )
    detailed: bool = setting(False, "Detailed prompt", "Add the rulebook. Small models learn faster without.")
    train_episodes: int = setting(400, "Training worlds", "Each gives one state, or one episode.", ge=1, le=10**6)


class Cern(Simulator):
    Options = CernOptions
    options: CernOptions
    description = "Find a particle, or show that there is none, on a budget."
    reply_hint = f"One JSON action, like {act('set_beam', energy=13)}."
    usual_turns = MAX_STEPS
    difficulties = tuple(LEVELS)

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {
            "format": Layer(0.02, "1 for a known action with its parameters."),
            "progress": Layer(0.1, "1 for a step done for the first time; −1 for one that is refused or repeated."),
            "discovery": Layer(3.0, "For mass, channel and spin at Z ≥ 5, or an evidenced null. Negative otherwise."),
            "calibration": Layer(0.5, "Less the squared error of the stated confidence."),
            "budget": Layer(0.5, "The share of credits left, with a right conclusion."),
        }

    @property
    def train_size(self) -> int:
        return self.options.train_episodes

    def reset(self, seed: int) -> Search:
        return Search(Lab(make_world(seed, self.options.scenario, self.options.difficulty)), self.options.detailed)

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        return POLICIES

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        return [
            *(act(name) for name, kind in ACTIONS.items() if not kind.parameters),
            *(act("set_beam", energy=13), act("set_trigger", trigger="inclusive"), act("collect", luminosity=10)),
            *(act("select_channel", channel=channel) for channel in CHANNELS),
            *(act("fit", mass=125), act("report_null", confidence=0.1)),
            act("claim", mass=125, channel="diphoton", spin=0, confidence=0.25),
        ]

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        endings = [outcome.facts for outcome in outcomes if "ending" in outcome.facts]
        claims = [each for each in endings if each["ending"] == "claim"]
        shares = {
            "discovery_rate": [
                each["ending"] == "claim" and each["is_true"] and each["is_proven"]
                for each in endings
                if each["exists"]
            ],
            "false_discovery_rate": [not each["is_true"] for each in claims],
            "evidenced_null_rate": [
                each["ending"] == "report_null" and each["is_proven"] for each in endings if not each["exists"]
            ],
            "mass_error_percent": [100 * each["mass_error"] for each in claims if each["is_true"]],
            "timeout_rate": [each["ending"] == "timeout" for each in endings],
        }
        return {name: fmean(values) for name, values in shares.items() if values}
