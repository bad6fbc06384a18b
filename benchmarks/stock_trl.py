"""Stock TRL on the workload, in a process of its own. It logs a line at each step's end, and times nothing."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import workload
from benchmarks.workload import Shape
from grpo_lab.core.files import append_record
from grpo_lab.models.devices import choose_device, choose_dtype


class Follower(TrainerCallback):
    """Has `generate` end each row where GRPO Lab's sample ended, and logs each step under GRPO Lab's names."""

    def __init__(self, model: Any, shape: Shape, lengths: list[list[int]], log: Path) -> None:
        self.shape, self.lengths, self.log, self.longest_prompt = shape, lengths, log, 0
        self.stop_ids = torch.tensor(model.generation_config.eos_token_id, device=choose_device("auto"))
        self.stock_generate, model.generate = model.generate, self.generate

    def generate(self, **arguments: Any) -> Tensor:
        self.longest_prompt = width = arguments["input_ids"].shape[1]
        ends = width + torch.tensor(self.lengths[0], device=self.stop_ids.device)

        def end_when_told(ids: Tensor, scores: Tensor) -> Tensor:
            scores[:, self.stop_ids] = torch.where(ends == ids.shape[1] + 1, 1e4, -torch.inf)[:, None]
            return scores

        return self.stock_generate(**arguments, logits_processor=[end_when_told] if self.shape.stop_chance else None)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.log.touch()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.lengths.pop(0)
            facts = {
                "prompts/max_length": self.longest_prompt,
                "completions/mean_length": logs["completions/mean_length"] / self.shape.turns,
                "gpu_memory_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
            }
            append_record(self.log, logs | facts)


def play_episodes(shape: Shape, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """With `generate` each turn."""
    tokenizer = trainer.processing_class
    openings = tokenizer(prompts)["input_ids"]
    rows, masks = [list(ids) for ids in openings], [list[int]() for _ in prompts]
    for turn in range(shape.turns):
        replies, _ = trainer._generate_single_turn(rows, None, {}, shape.samples)
        for row, mask, reply in zip(rows, masks, replies, strict=True):
            observed = workload.observation(shape, tokenizer.decode(reply)) if turn < shape.turns - 1 else ""
            seen = tokenizer(observed, add_special_tokens=False)["input_ids"]
            row += reply + seen
            mask += [1] * len(reply) + [0] * len(seen)
    completions = [row[len(opening) :] for row, opening in zip(rows, openings, strict=True)]
    return {"prompt_ids": openings, "completion_ids": completions, "logprobs": None, "env_mask": masks}


def example(shape: Shape, index: int) -> dict[str, Any]:
    text = workload.prompt(shape, index)
    if shape.has_image:
        return {"prompt": [{"role": "user", "content": text}], "image": workload.picture(index)}
    return {"prompt": text}


def arbitrary(completions: list[Any], **_: Any) -> list[float]:
    return [workload.reward(str(completion)) for completion in completions]


def train(
    name: str,
    shape: Shape,
    lengths: list[list[int]],
    log: Path,
    micro_batch: int,
    autocast: bool,
    continuous: bool = False,
) -> None:
    device, steps = choose_device("auto"), len(lengths)
    dtype = choose_dtype("auto", device)
    arguments = GRPOConfig(
        output_dir=str(log.parent),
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
    model = (AutoModelForImageTextToText if shape.has_image else AutoModelForCausalLM).from_pretrained(
        name, dtype=dtype
    )
    targets = r".*text_model\..*_proj" if shape.has_image else "all-linear"
    GRPOTrainer(
        model=model,
        reward_funcs=arbitrary,
        args=arguments,
        train_dataset=Dataset.from_list([example(shape, index) for index in range(steps * shape.prompts)]),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=workload.RANK, lora_alpha=workload.ALPHA, target_modules=targets
        ),
        rollout_func=partial(play_episodes, shape) if shape.turns > 1 else None,
        callbacks=[Follower(model, shape, lengths, log)],
    ).train()


if __name__ == "__main__":
    name, shape, lengths, log, settings = json.loads(sys.argv[1])
    train(name, Shape(*shape), lengths, Path(log), **settings)
