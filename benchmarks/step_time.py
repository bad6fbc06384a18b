"""Whole training steps, GRPO Lab beside stock TRL: `python -m benchmarks.step_time`.

Each contender runs alone, with the same allocator settings. TRL runs at several settings, and the ratios are
against whichever was fastest.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from benchmarks.contenders import Contender, GrpoLab, Measurement, Trl
from benchmarks.workload import SHAPES, TEXT_MODEL, VISION_MODEL, Shape
from grpo_lab.core.hardware import describe_hardware, find_gpu
from grpo_lab.process.children import start_module


def workload_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model")
    parser.add_argument("--shape", choices=list(SHAPES), default="long-prompts")
    parser.add_argument("--change", type=json.loads, default={}, help='in the shape, like {"prompts": 8}')
    return parser


def prepare(options: argparse.Namespace, model: Path) -> Shape:
    """Saves the model that all contenders load, in a process that then lets go of its memory."""
    shape = SHAPES[options.shape]._replace(**options.change)
    name = options.model or (VISION_MODEL if shape.has_image else TEXT_MODEL)
    print(f"{name}, {shape}, {describe_hardware()}", flush=True)
    if start_module("benchmarks.stopping", json.dumps(shape), name, str(model)).wait():
        raise RuntimeError(f"{name} could not be prepared.")
    return shape


def show(name: str, settings: dict[str, Any], contender: Contender) -> Measurement:
    result = contender.measure()
    print(f"{name:9}{json.dumps(settings):42}{result}", flush=True)
    return result


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up")
    parser.add_argument("--ours", type=json.loads, nargs="+", default=[{}], help='like {"torch_compile": true}')
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[16, 4], help="TRL's, to try")
    parser.add_argument("--autocast", type=json.loads, nargs="+", default=[True, False], help="TRL's, to try")
    options = parser.parse_args()

    with TemporaryDirectory() as scratch:
        shape = prepare(options, model := Path(scratch, "model"))
        ours, stock, lengths = [], [], list[list[int]]()
        for settings in options.ours:
            lab = GrpoLab(Path(mkdtemp(dir=scratch)), model, shape, options.steps, **settings)
            ours.append((settings, show("GRPO Lab", settings, lab)))
            lengths = lengths or lab.lengths()
        tries = [{"micro_batch": size, "autocast": on} for size, on in product(options.micro_batches, options.autocast)]
        # Continuous batching cannot be told where to end rows, so it stops at the same tokens by its own chance.
        for settings in tries + [each | {"continuous": True} for each in tries[:1] if find_gpu()]:
            stock.append(show("TRL", settings, Trl(Path(mkdtemp(dir=scratch)), model, shape, lengths, **settings)))
    if any(each.tokens != ours[0][1].tokens for each in stock[: len(tries)]):
        raise RuntimeError("The token counts differ, so the times cannot be compared.")
    for settings, each in ours if stock else ():
        fastest = min(stock, key=lambda each: median(each.steps))
        print(
            f"GRPO Lab {json.dumps(settings)} against TRL at its fastest: "
            f"{median(fastest.steps) / median(each.steps):.1f}× the speed, "
            f"{each.peak_bytes / fastest.peak_bytes:.2f} of the peak memory."
        )


if __name__ == "__main__":
    main()
