"""A copy of a model with other end tokens, so that its completions are as long as a shape asks."""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoProcessor

from benchmarks import workload
from benchmarks.workload import Shape
from grpo_lab.config.sections import Decoding
from grpo_lab.models.loading import load_base
from grpo_lab.models.policy import Policy
from grpo_lab.models.sampler import sample

PROBES, PROBE_TOKENS = 16, 64


def save_model_for(shape: Shape, name: str, folder: Path) -> None:
    base = load_base(name)
    model, tokenizer = base.transformer, base.encoder.tokenizer
    probabilities = _usual_probabilities(base, shape) if shape.stop_chance else None
    with torch.no_grad():
        logits = model(**tokenizer(workload.WORDS, return_tensors="pt").to(base.device)).logits[0, :, : len(tokenizer)]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(int(logits.log_softmax(dim=1).amax(dim=0).argmin()))
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    others = [] if probabilities is None else _tokens_that_add_up_to(shape.stop_chance, probabilities)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *others]
    model.save_pretrained(folder)
    if shape.has_image:
        AutoProcessor.from_pretrained(name, do_image_splitting=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def _usual_probabilities(base: Policy, shape: Shape) -> Tensor:
    """Of each token, over the model's own samples."""
    prompts = [base.encoder.encode_prompt(workload.prompt(shape, -1 - index)) for index in range(PROBES)]
    probabilities = [
        base.model(torch.tensor([prompt + ids], device=base.device)).logits[0, len(prompt) - 1 : -1].float().softmax(1)
        for prompt, ids in zip(prompts, sample(base, prompts, range(PROBES), Decoding(PROBE_TOKENS)), strict=True)
    ]
    return torch.cat(probabilities).mean(dim=0).cpu()


def _tokens_that_add_up_to(chance: float, probabilities: Tensor) -> list[int]:
    shuffled = torch.randperm(len(probabilities), generator=torch.Generator().manual_seed(0))
    rare = shuffled[probabilities[shuffled] < chance / 20]
    return rare[probabilities[rare].cumsum(dim=0) < chance].tolist()


if __name__ == "__main__":
    save_model_for(Shape(*json.loads(sys.argv[1])), sys.argv[2], Path(sys.argv[3]))
