"""An evaluation's result, where it is kept, and what it says in words. Imports no torch."""

import hashlib
import json
from pathlib import Path
from textwrap import shorten

from pydantic import BaseModel

from engine.config import Eval, RunConfig
from engine.config_files import flatten
from engine.evaluation.held_out import PolicyScore
from engine.evaluation.statistics import Interval
from engine.runs.run import Run


class Evaluation(BaseModel):
    step: int  # of the checkpoint that is "trained"
    settings: Eval
    paired: bool = True
    policies: dict[str, PolicyScore]
    trained_vs: dict[str, Interval]
    start_vs_base: Interval  # the credit of the warm start or the starting adapter
    trained_vs_start_by_layer: dict[str, Interval]  # unweighted
    prompt_use: Interval | None  # greedy reward with its own prompts, less that with other states' prompts

    @property
    def improved(self) -> bool:
        return all(gain.low > 0 for name, gain in self.trained_vs.items() if name in ("start", "constant"))

    def verdict(self) -> str:
        gain = self.trained_vs["start"]
        sentence = f"After GRPO the model is {_compared(gain)} its start ({gain})"
        if constant := self.trained_vs.get("constant"):
            sentence += f", and {_compared(constant)} the best constant reply ({constant})"
        return sentence + ("." if self.paired else ". The comparison is unpaired.")

    def method(self) -> str:
        pairing = "paired differences" if self.paired else "unpaired differences, as the environment ignores seeds"
        unit = "problems" if self.settings.mode == "decisions" else "episodes"
        decoding = "greedy decoding" if self.settings.greedy else "sampled as in training"
        return (
            f"Step {self.step}, on {self.settings.episodes} held-out {unit} ({self.settings.split} "
            f"split), {decoding}. Brackets are 95% intervals on {pairing}."
        )

    def credits(self) -> dict[str, Interval]:
        return {
            "Before GRPO (start − base)": self.start_vs_base,
            "GRPO (trained − start)": self.trained_vs["start"],
            **{f"GRPO on {name}, unweighted": gain for name, gain in self.trained_vs_start_by_layer.items()},
            **({"Use of the prompt (greedy; own − swapped prompts)": self.prompt_use} if self.prompt_use else {}),
        }


def _compared(difference: Interval) -> str:
    if difference.low > 0:
        return "better than"
    return "worse than" if difference.high < 0 else "not distinguishable from"


def policy_table(policies: dict[str, PolicyScore], trained_vs: dict[str, Interval] | None = None) -> list[list[str]]:
    """A header and a row for each policy, for the terminal, the page and the model card alike."""
    layers = list(next(iter(policies.values())).layers) if policies else []
    table = [["Policy", "Reward", *(["Trained − this"] if trained_vs else []), *layers]]
    for name, score in policies.items():
        table.append(
            [
                f"{name} ({shorten(score.reply, 40, placeholder='…')})" if score.reply else name,
                f"{score.mean:.3f}",
                *([str(trained_vs.get(name, ""))] if trained_vs else []),
                *("–" if mean is None else f"{mean:.3f}" for mean in score.layers.values()),
            ]
        )
    return table


def result_file(run: Run, config: RunConfig, step: int) -> Path:
    # Named by what differs from the run's own settings, which a release with more settings leaves the same.
    own = flatten(run.config.model_dump())
    changes = sorted((key, value) for key, value in flatten(config.model_dump()).items() if own.get(key) != value)
    suffix = f"-{hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:12]}" if changes else ""
    return run.folder / "evaluations" / f"{step}{suffix}.json"


def stored_evaluation(run: Run, config: RunConfig | None = None) -> Evaluation | None:
    """Of the latest checkpoint, with these settings or else the run's own."""
    path = result_file(run, config or run.config, run.saved_step())
    return Evaluation.model_validate_json(path.read_bytes()) if path.exists() else None
