"""LifeStack: resolve a personal crisis without wrecking the rest."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from grpo_lab.core.settings import AsText, setting
from grpo_lab.envs.contract import Layer, Outcome, Problem, ScriptedPolicy
from grpo_lab.envs.lifestack.episode import LAYERS, Struggle
from grpo_lab.envs.lifestack.policies import CONSTANT_REPLIES, POLICIES
from grpo_lab.envs.lifestack.world import LEVELS, MAX_STEPS, opening
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.simulator import Simulator


class LifeStackOptions(EnvOptions):
    difficulty: AsText[Literal["mixed", "1", "2", "3", "4", "5"]] = setting(
        "mixed", "Difficulty", "Harder has a larger shock, longer routes, and events that close them."
    )
    detailed: bool = setting(False, "Detailed prompt", "Add the rulebook and all 23 metrics.")
    train_episodes: int = setting(2000, "Training crises", "Each gives one state, or one episode.", ge=1, le=10**6)


class LifeStack(Simulator):
    Options = LifeStackOptions
    options: LifeStackOptions
    description = "Resolve a personal crisis without wrecking the rest."
    reply_hint = f"One JSON object, like {CONSTANT_REPLIES[0]}"
    usual_turns = MAX_STEPS
    difficulties = tuple(map(str, LEVELS))

    @property
    def layers(self) -> Mapping[str, Layer]:
        return LAYERS

    @property
    def train_size(self) -> int:
        return self.options.train_episodes

    def reset(self, seed: int) -> Struggle:
        level = self.options.difficulty
        return Struggle(opening(seed, None if level == "mixed" else int(level)), self.options.detailed)

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        return POLICIES

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        return CONSTANT_REPLIES

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        endings = [outcome.facts for outcome in outcomes if outcome.facts["over"]]
        figures = {}
        for level in LEVELS:
            solved = [each["solved"] for each in endings if each["difficulty"] == level]
            if solved:
                figures[f"success_rate/difficulty_{level}"] = fmean(solved)
        return figures
