"""Whole training steps, GRPO Lab beside stock TRL: `python -m benchmarks.step_time`.

Each contender runs alone in a fresh process with the same allocator settings. This process holds the
only clock. TRL runs at several settings, and the ratios are against whichever was fastest.
"""

import argparse
import json
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.contenders import MARK
from benchmarks.workload import SHAPES, save_model_that_never_stops
from engine.hardware import describe_hardware, find_gpu
from engine.processes import start_module


class Measurement(NamedTuple):
    first_step: float  # from the process's start: imports, loading and warm-up
    steps: list[float]  # the later ones
    peak_bytes: int  # allocated on the GPU if there is one, otherwise resident
    tokens: int  # in all prompts and completions

    def __str__(self) -> str:
        return (
            f"{median(self.steps):6.2f} s a step ({min(self.steps):.2f}-{max(self.steps):.2f})  "
            f"{self.peak_bytes / 2**30:5.2f} GB  {self.tokens} tokens  first step done at {self.first_step:.0f} s"
        )


def measure(contender: str, model: str, shape: str, steps: int, **settings: object) -> Measurement:
    began, ends, facts, chatter, resident = time.perf_counter(), [], [], [], [0]
    arguments = (contender, model, shape, str(steps), json.dumps(settings))
    with start_module("benchmarks.contenders", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        threading.Thread(target=_watch_memory, args=[child.pid, resident], daemon=True).start()
        for line in map(bytes.decode, child.stdout or ()):
            if MARK in line:
                ends.append(time.perf_counter())
                facts.append(json.loads(line.partition(MARK)[2]))
            chatter.append(line)
    if len(ends) != steps or any(step["groups_without_signal"] for step in facts):
        raise RuntimeError(f"The contender failed, or a group's rewards were all equal:\n{''.join(chatter)}")
    later_steps = [end - start for start, end in pairwise(ends)]
    tokens = sum(step["tokens"] for step in facts)
    result = Measurement(ends[0] - began, later_steps, facts[-1]["gpu_bytes"] or resident[0], tokens)
    print(f"{contender:9}{json.dumps(settings):40}{result}", flush=True)
    return result


def _watch_memory(pid: int, peak: list[int]) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        while True:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=list(SHAPES), default="long-prompts")
    parser.add_argument("--steps", type=int, default=3, help="the first is warm-up")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[16, 4, 1], help="TRL's, to try")
    parser.add_argument("--checkpointing", nargs="+", default=["auto", "on", "off"], help="ours, to try")
    options = parser.parse_args()
    print(f"{options.model}, {SHAPES[options.shape]}, {describe_hardware()}", flush=True)

    with tempfile.TemporaryDirectory() as model:
        save_model_that_never_stops(options.model, model)
        job = (model, options.shape, options.steps)
        ours = {mode: measure("GRPO Lab", *job, gradient_checkpointing=mode) for mode in options.checkpointing}
        stock = [
            measure("TRL", *job, micro_batch=micro_batch, autocast=autocast)
            for micro_batch in options.micro_batches
            for autocast in (True, False)
        ]
        if find_gpu():
            stock.append(measure("TRL", *job, micro_batch=options.micro_batches[0], autocast=True, continuous=True))
    if len({each.tokens for each in [*ours.values(), *stock]}) > 1:
        raise RuntimeError("The token counts differ, so the times cannot be compared.")
    fastest = min(stock, key=lambda each: median(each.steps))
    for mode, each in ours.items():
        print(
            f"Against TRL at its fastest, with gradient checkpointing {mode}: "
            f"{median(fastest.steps) / median(each.steps):.1f}× the speed, "
            f"{each.peak_bytes / fastest.peak_bytes:.2f} of the peak memory."
        )


if __name__ == "__main__":
    main()
