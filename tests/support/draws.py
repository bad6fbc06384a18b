"""Checking sampled tokens without depending on how a CPU rounds.

Two right ways to compute a model's probabilities differ in their last bits. Now and then a row's random number falls
between their boundaries, they pick neighbouring tokens, and all later tokens differ. So tests do not compare two
paths' tokens. They check every token of each against one plain pass over the whole row, with no cache or padding.
"""

from random import Random

import torch

ROUNDING = 1e-4  # of a cumulative probability, or of a logit when sampling is greedy


@torch.no_grad()
def assert_drawn_from(model, completions, prompts, seeds, decoding):
    """Each token is the one that its row's seed picks from `model`, and each row ends where it should."""
    assert not decoding.top_k and decoding.top_p == 1
    stop_ids = set(model.generation_config.eos_token_id)
    for row, (prompt, completion, seed) in enumerate(zip(prompts, completions, seeds, strict=True)):
        assert not stop_ids.intersection(completion[:-1]), f"row {row} goes on after its end"
        assert len(completion) <= decoding.max_new_tokens, f"row {row} is too long"
        assert completion[-1] in stop_ids or len(completion) == decoding.max_new_tokens, f"row {row} ends early"
        ids = torch.tensor([[*prompt, *completion]], device=model.device)
        logits = model(ids).logits[0, len(prompt) - 1 : -1]
        miss, place = misses(logits, completion, seed, decoding.temperature).max(dim=0)
        assert miss < ROUNDING, f"row {row}: token {place} is {miss:.2g} away from being drawn"


def misses(logits, completion, seed, temperature):
    """How far each token is from being the one drawn: zero or less if it is."""
    logits = logits.cpu().double()
    chosen = (range(len(completion)), completion)
    if temperature == 0:
        return logits.max(dim=1).values - logits[chosen]
    probabilities = (logits / temperature).softmax(dim=1)
    upper = probabilities.cumsum(dim=1)[chosen]
    lower = upper - probabilities[chosen]
    rng = Random(seed)
    targets = torch.tensor([1 - rng.random() for _ in completion], dtype=torch.float64)
    return torch.maximum(lower - targets, targets - upper)
