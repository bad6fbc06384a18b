"""One contender's training run, in a process of its own. It prints a line at each step's end, and times nothing."""

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks import workload
from benchmarks.workload import SHAPES, Shape
from engine.config import parse_config
from engine.envs.contract import Environment, EnvOptions, Episode, Layer, Outcome, Problem, Reply, Split
from engine.envs.registry import ENVIRONMENTS
from engine.models.devices import choose_device, choose_dtype
from engine.runs.status import Phase
from engine.runs.store import RunStore
from engine.training.reporter import Reporter
from engine.training.worker import work

MARK = "step ended: "


def announce(tokens: float, groups_without_signal: float) -> None:
    gpu_bytes = None
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        gpu_bytes = torch.cuda.max_memory_allocated()
    facts = {"tokens": round(tokens), "groups_without_signal": groups_without_signal, "gpu_bytes": gpu_bytes}
    print(MARK + json.dumps(facts), flush=True)


def run_grpo_lab(model: str, shape: Shape, steps: int, scratch: Path, **settings: str) -> None:
    """The product's own worker, run folder and logs included."""

    class OneReply(Episode):
        done = False

        def __init__(self, seed: int) -> None:
            self.seed = seed

        def observe(self) -> str:
            return workload.prompt(shape, self.seed)

        def step(self, reply: Reply) -> Outcome:
            self.done = True
            return Outcome({"arbitrary": workload.reward(reply.text)}, None)

    class Workload(Environment):
        Options = EnvOptions
        train_size = steps * shape.prompts

        @property
        def layers(self) -> Mapping[str, Layer]:
            return {"arbitrary": Layer(1.0, "")}

        def problem(self, split: Split, index: int) -> Problem:
            return Problem(index)

        def reset(self, seed: int) -> Episode:
            return OneReply(seed)

    class Announcer(Reporter):
        def report(self, phase: Phase, done: int = 0, total: int = 0) -> None:
            super().report(phase, done, total)
            if phase == "grpo" and done:
                last = self.run.metrics()[-1]
                row_tokens = last["prompts/mean_length"] + last["completions/mean_length"]
                announce(row_tokens * shape.prompts * shape.samples, last["frac_reward_zero_std"])

    ENVIRONMENTS["workload"] = Workload
    train = {"max_steps": steps, "prompts_per_step": shape.prompts, "learning_rate": workload.LEARNING_RATE}
    tables = {
        "model": model,
        "env": {"name": "workload"},
        "sampling": {"num_generations": shape.samples, "max_completion_length": shape.new_tokens},
        "train": train | {"beta": shape.beta},
        "lora": {"rank": workload.RANK, "alpha": workload.ALPHA},
        "eval": {"episodes": 0},
    }
    work(Announcer(RunStore(scratch).create(parse_config(tables | settings))))


def run_trl(
    model: str, shape: Shape, steps: int, scratch: Path, micro_batch: int, autocast: bool, continuous: bool = False
) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def arbitrary(completions: list[str], **_: Any) -> list[float]:
        return [workload.reward(text) for text in completions]

    class Announcer(TrainerCallback):
        tokens_before = 0

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                announce(logs["num_tokens"] - self.tokens_before, logs["frac_reward_zero_std"])
                self.tokens_before = int(logs["num_tokens"])

    device = choose_device("auto")
    dtype = choose_dtype("auto", device)
    arguments = GRPOConfig(
        output_dir=str(scratch),
        use_cpu=device.type == "cpu",
        bf16=autocast and dtype == torch.bfloat16,
        gradient_checkpointing=False,
        use_transformers_continuous_batching=continuous,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=shape.prompts * shape.samples // micro_batch,
        num_generations=shape.samples,
        max_completion_length=shape.new_tokens,
        beta=shape.beta,
        learning_rate=workload.LEARNING_RATE,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
        reward_funcs=arbitrary,
        args=arguments,
        train_dataset=Dataset.from_list([{"prompt": workload.prompt(shape, n)} for n in range(steps * shape.prompts)]),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=workload.RANK, lora_alpha=workload.ALPHA, target_modules="all-linear"
        ),
        callbacks=[Announcer()],
    ).train()


def main(contender: str, model: str, shape: str, steps: str, settings: str) -> None:
    train: Any = {"GRPO Lab": run_grpo_lab, "TRL": run_trl}[contender]
    with tempfile.TemporaryDirectory() as scratch:
        train(model, SHAPES[shape], int(steps), Path(scratch), **json.loads(settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
