"""Starting each contender in a fresh process, and following it with the only clock."""

import json
import os
import subprocess
import time
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import psutil

from benchmarks import workload
from benchmarks.workload import Shape
from grpo_lab.config.loading import to_toml
from grpo_lab.config.run_config import RunConfig, parse_config
from grpo_lab.core.files import read_records
from grpo_lab.process.children import start_module
from grpo_lab.runs.store import RunStore

TICK = 0.02
TICKS_A_MEMORY_READING = 25


class Measurement(NamedTuple):
    first_step: float  # from the process's start: imports, loading, warm-up and any compiling
    steps: list[float]  # the later ones
    peak_bytes: int  # allocated on the GPU if there is one, otherwise resident in all of the contender's processes
    tokens: tuple[int, float]  # of the longest prompt, and of a completion on average

    def __str__(self) -> str:
        return (
            f"{median(self.steps):6.2f} s a step ({min(self.steps):.2f}-{max(self.steps):.2f})  "
            f"{self.peak_bytes / 2**30:5.2f} GB  {self.tokens[0]} + {self.tokens[1]} tokens  "
            f"first step done at {self.first_step:.0f} s"
        )


class Contender:
    def __init__(self, folder: Path, steps: int, module: str, *arguments: str) -> None:
        self.folder, self.steps, self.began = folder, steps, time.perf_counter()
        with (folder / "output").open("wb") as output:
            self.child = start_module(module, *arguments, stdout=output, stderr=subprocess.STDOUT)

    def log(self) -> Path:
        return self.folder / "metrics.jsonl"

    def gpu_bytes(self, records: list[dict[str, Any]]) -> int | None:
        return records[-1]["gpu_memory_bytes"]

    def measure(self) -> Measurement:
        ends, resident = list[float](), 0
        with self.child:
            for tick in count():
                has_ended = self.child.poll() is not None
                with suppress(FileNotFoundError):
                    ends += [time.perf_counter()] * (self.log().read_bytes().count(b"\n") - len(ends))
                if has_ended:
                    break
                if tick % TICKS_A_MEMORY_READING == 0:
                    resident = max(resident, self._resident_bytes())
                time.sleep(TICK)
        if self.child.returncode or len(ends) != self.steps:
            raise RuntimeError(f"The contender failed:\n{(self.folder / 'output').read_text()}")
        records = [record for record, _ in read_records(self.log())]
        if any(record["frac_reward_zero_std"] for record in records):
            raise RuntimeError("A group's rewards were all equal.")
        longest = max(record["prompts/max_length"] for record in records)
        tokens = (round(longest), round(fmean(record["completions/mean_length"] for record in records), 2))
        steps = [end - start for start, end in pairwise(ends)]
        return Measurement(ends[0] - self.began, steps, self.gpu_bytes(records) or resident, tokens)

    def _resident_bytes(self) -> int:
        with suppress(psutil.Error):
            parent = psutil.Process(self.child.pid)
            return sum(each.memory_info().rss for each in [parent, *parent.children(recursive=True)])
        return 0


class GrpoLab(Contender):
    """`grpo-lab train`, as a person runs it."""

    def __init__(self, folder: Path, model: Path, shape: Shape, steps: int, **settings: Any) -> None:
        self.store = RunStore(folder)
        (folder / "run.toml").write_text(to_toml(config_for(model, shape, steps, **settings)))
        os.environ["GRPO_LAB_HOME"] = str(folder)
        super().__init__(folder, steps, "grpo_lab_ui.cli.main", "train", str(folder / "run.toml"))

    def log(self) -> Path:
        return next(self.folder.glob("runs/*/metrics.jsonl"), super().log())

    def gpu_bytes(self, records: list[dict[str, Any]]) -> int | None:
        return self.store.runs()[0].status().progress.gpu_memory_bytes

    def lengths(self) -> list[list[int]]:
        """Of each step's completions."""
        return [
            [rollout["replies"][0]["token_count"] for group in record["groups"] for rollout in group["rollouts"]]
            for record, _ in read_records(self.store.runs()[0].rollouts_log)
        ]


class Trl(Contender):
    def __init__(self, folder: Path, model: Path, shape: Shape, lengths: list[list[int]], **settings: Any) -> None:
        job = [str(model), shape, lengths, str(folder / "metrics.jsonl"), settings]
        super().__init__(folder, len(lengths), "benchmarks.stock_trl", json.dumps(job))


def config_for(model: Path, shape: Shape, steps: int, **settings: Any) -> RunConfig:
    mode = "episodes" if shape.turns > 1 else "decisions"
    train = {"max_steps": steps, "prompts_per_step": shape.prompts, "learning_rate": workload.LEARNING_RATE}
    tables = {
        "model": str(model),
        "env": {"name": "python", "path": str(Path(__file__).with_name("workload_env.py")), "options": shape._asdict()},
        "sampling": {"num_generations": shape.samples, "max_completion_length": shape.new_tokens},
        "train": train | {"beta": shape.beta, "mode": mode},
        "lora": {"rank": workload.RANK, "alpha": workload.ALPHA},
        "eval": {"episodes": 0, "mode": mode},
    }
    return parse_config(tables | settings)
