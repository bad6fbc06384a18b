"""One pass over held-out problems, beside transformers' batched `generate`: `python -m benchmarks.evaluation_time`.

GRPO Lab plays and scores its environment with an adapter. `generate` only samples, and as if it were merged.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import workload
from benchmarks.contenders import config_for
from benchmarks.step_time import prepare, workload_parser
from benchmarks.workload import Shape
from grpo_lab.process.children import CHILD_ENVIRONMENT, start_module

WARM_UP_PROBLEMS = 2
Pass = Callable[[int], object]


def seconds(name: str, run: Pass, problems: int) -> float:
    run(WARM_UP_PROBLEMS)
    began = time.perf_counter()
    run(problems)
    took = time.perf_counter() - began
    print(f"{name:30}{took:7.1f} s", flush=True)
    return took


def time_ours(model: Path, shape: Shape, problems: int) -> float:
    from grpo_lab.config.sections import Decoding
    from grpo_lab.evaluation.held_out import HeldOut
    from grpo_lab.models.adapters import with_new_adapter
    from grpo_lab.models.loading import load_base
    from grpo_lab.rollouts.model_actor import model_actor
    from grpo_lab.rollouts.task import Task

    config = config_for(model, shape, steps=1)
    actor = model_actor(with_new_adapter(load_base(str(model)), config.lora, 0), Decoding.of(config.sampling))
    with closing(Task(config)) as task:
        task.prepare()
        return seconds(
            "GRPO Lab",
            lambda size: HeldOut(task, config.eval.model_copy(update={"episodes": size})).trial(actor),
            problems,
        )


def time_generate(folder: Path, shape: Shape, problems: int, batch_sizes: list[int]) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from grpo_lab.models.devices import choose_device, choose_dtype

    device, tokenizer = choose_device("auto"), AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=choose_dtype("auto", device), device_map=device)

    def generate(batch_size: int, size: int) -> None:
        for start in range(0, size, batch_size):
            texts = [workload.prompt(shape, index) for index in range(start, min(size, start + batch_size))]
            batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
            tokenizer.batch_decode(model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=shape.new_tokens))

    return min(seconds(f"generate, batches of {size}", partial(generate, size), problems) for size in batch_sizes)


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[25, 200], help="generate's, to try")
    options = parser.parse_args()
    if not CHILD_ENVIRONMENT.keys() <= os.environ.keys():  # a worker's allocator settings are read as a process starts
        sys.exit(start_module("benchmarks.evaluation_time", *sys.argv[1:]).wait())
    with TemporaryDirectory() as folder:
        shape = prepare(options, model := Path(folder))
        ours = time_ours(model, shape, options.problems)
        if options.batch_sizes:
            print(f"{time_generate(model, shape, options.problems, options.batch_sizes) / ours:.1f}× the speed.")


if __name__ == "__main__":
    main()
