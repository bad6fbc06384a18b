"""RookWorld: one model as chess player and chess simulator.

python-chess is under the GPL, so it is imported only once this environment is used.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from grpo_lab.core.errors import InputError, blaming
from grpo_lab.core.seeds import seeded
from grpo_lab.core.settings import setting
from grpo_lab.envs.contract import Episode, Layer, Outcome, Problem, ScriptedPolicy, Split
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.registered import RegisteredEnvironment

if TYPE_CHECKING:
    from grpo_lab.envs.rookworld.world import World


class RookWorldOptions(EnvOptions):
    path: str | None = setting(None, "Positions", "A FEN or PGN file. Empty uses seeded play.", widget="file")
    policy_share: float = setting(0.8, "Policy share", "Of the prompts; the rest are for the simulator.", ge=0, le=1)
    depth: int = setting(10, "Stockfish depth", "For the five best moves.", ge=1, le=20)
    train_prompts: int = setting(5000, "Training prompts", "From seeded play.", ge=1, le=10**6)
    most_plies: int = setting(120, "Longest game", "In half-moves of seeded play. 10 keeps to openings.", ge=4, le=300)
    game: bool = setting(
        False, "Whole games", "From the opening position, as Play does for two players.", advanced=True
    )


class RookWorld(RegisteredEnvironment):
    Options = RookWorldOptions
    options: RookWorldOptions
    description = "Chess: choose a move as Stockfish would, or predict what one does."
    reply_hint = "After P:, like M: e2e4 d2d4 E: 0.3 0.3 B: e2e4. After A:, the next FEN+0.001+0+0."
    versus = {"game": True}  # noqa: RUF012 (declared as a ClassVar in the base class)

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {
            "format_valid": Layer(0.1, "1 for a well-formed record."),
            "best_move": Layer(0.5, "Policy: 1 down to 0.2 for Stockfish’s five; 0.1 if legal; −1 if not."),
            "candidates": Layer(0.3, "Policy: the overlap with Stockfish’s five, less the share that is illegal."),
            "evals": Layer(0.2, "Policy: how close the evaluations are; negative for a wrong sign."),
            "next_state": Layer(0.7, "Simulator: 1 for exactly the next FEN."),
            "outcome": Layer(0.3, "Simulator: the share of the reward and two flags that are right."),
        }

    @cached_property
    def world(self) -> "World":
        from grpo_lab.envs.rookworld.world import World

        return World(self.options)

    def resolved_options(self) -> RookWorldOptions:
        from grpo_lab.envs.rookworld.stockfish import find_stockfish

        if self.options.policy_share:
            find_stockfish()
        with blaming("env.path"):
            if self.options.path and not Path(self.options.path).is_absolute():
                raise InputError(f"there is no file {self.options.path}")
            _ = self.world
        return self.options

    def prepare(self) -> list[str]:
        sizes = ", ".join(f"{len(each):,} for {split}" for split, each in (self.world.given or {}).items())
        return [f"Positions: {sizes}."] if sizes else []

    def close(self) -> None:
        if "world" in vars(self):
            self.world.stockfish.close()

    @property
    def train_size(self) -> int:
        return self.held_out_size("train") or self.options.train_prompts

    def held_out_size(self, split: Split) -> int | None:
        return len(self.world.given[split]) if self.world.given else None

    def reset(self, seed: int) -> Episode:
        return self.world.episode(seed)

    def episode_from_row(self, row: Mapping[str, Any]) -> Episode:
        if not isinstance(row.get("prompt"), str):
            raise InputError('needs "prompt" as text, which begins with "P: " or "A: "')
        return self.world.episode_for(row["prompt"])

    def task_names(self) -> Sequence[str]:
        return ("policy", "simulator")

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        from grpo_lab.envs.rookworld.policies import POLICIES

        return POLICIES

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        return self.world.constant_replies([problem.seed for problem in problems])

    def demonstration(self, episode: Episode) -> str:
        return self.scripted_policies()["oracle"](episode, seeded(0))

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        facts = [outcome.facts for outcome in outcomes]
        values = {}
        for rate in ("legal", "best"):
            for colour in ("white", "black"):
                values[f"{rate}_move_rate/{colour}"] = [each[rate] for each in facts if each.get("colour") == colour]
        values["next_state_accuracy"] = [each["next_state"] for each in facts if "next_state" in each]
        return {name: fmean(each) for name, each in values.items() if each}
