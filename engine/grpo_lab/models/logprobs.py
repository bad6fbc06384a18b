"""Log-probabilities and entropies of completions, for the loss, the reference and the warm start."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.fast.prefix_tree import Ints, build_tree
from grpo_lab.models.fast.projection import projection
from grpo_lab.models.fast.tree_attention import tree_forward
from grpo_lab.models.policy import Policy

CPU_CHUNK_LOGITS = 2**22
GPU_CHUNK_LOGITS = 2**27
Rows = Sequence[Sequence[int]]
Head = Callable[[Tensor], Tensor]


def completion_logprobs(
    policy: Policy,
    prompts: Rows,
    completions: Rows,
    temperature: float | Sequence[float] = 1.0,
    entropy_grad: bool = False,
    cache: PrefixCache | None = None,
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropies, each [rows, longest completion], with zeros after a completion's end.

    `temperature` is one for all rows, or one for each. `cache` may hold parts of the prompts.
    """
    # Nothing is predicted from a row's last token, so the model never sees it.
    rows = [[*prompt, *completion[:-1]] for prompt, completion in zip(prompts, completions, strict=True)]
    forward = partial(_forward_shared, cache=cache) if policy.fast else _forward_plain
    states, places, head = forward(policy, rows, [len(completion) for completion in completions])
    targets = np.concatenate([np.asarray(completion, dtype=np.int64) for completion in completions])
    lengths = [len(completion) for completion in completions]
    temperatures = np.repeat(np.broadcast_to(temperature, len(rows)), lengths)
    flat = _score_in_chunks(policy, states, head, np.concatenate(places), targets, temperatures, entropy_grad)
    logprobs, entropies = (pad_sequence(list(values.split(lengths)), batch_first=True) for values in flat)
    return logprobs, entropies


def _forward_shared(
    policy: Policy, rows: Rows, lengths: list[int], cache: PrefixCache | None
) -> tuple[Tensor, list[Ints], Head]:
    """States, the places among them of each row's last `length` tokens, and what makes them logits."""
    tree = build_tree(rows)
    places = [path[len(path) - length :] for path, length in zip(tree.paths, lengths, strict=True)]
    known = cache.known(tree, np.concatenate(places)) if cache else None
    states, head = tree_forward(policy, tree, known=known), policy.transformer.get_output_embeddings()
    return states, list(map(known.among_others, places)) if known else places, projection(states.dtype, head)


def _forward_plain(policy: Policy, rows: Rows, lengths: list[int]) -> tuple[Tensor, list[Ints], Head]:
    # Padding on the right leaves every real token's position and context as they are alone.
    batch = policy.encoder.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    width = max(map(len, rows))
    needed = width - min(len(row) - length for row, length in zip(rows, lengths, strict=True))
    can_skip = "logits_to_keep" in inspect.signature(policy.transformer.forward).parameters
    options = {"logits_to_keep": needed} if can_skip else {}
    logits = policy.model(**batch.to(policy.device), use_cache=False, **options).logits
    kept = logits.shape[1]
    places = [
        number * kept + np.arange(len(row) - length, len(row)) - (width - kept)
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True))
    ]
    return logits.flatten(0, 1), places, torch.nn.Identity()


def _score_in_chunks(
    policy: Policy,
    states: Tensor,
    head: Head,
    places: Ints,
    targets: Ints,
    temperatures: np.ndarray,
    entropy_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Each distinct place and temperature goes through the head once, and only one chunk's logits exist at a time."""

    def score(chunk: Tensor, temperature: Tensor, chunk_places: Tensor, chunk_targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = (head(chunk) / temperature if is_scaled else head(chunk)).log_softmax(dim=1, dtype=torch.float32)
        chosen = logprobs[chunk_places, chunk_targets]  # the backward pass repeats no more than it needs
        logprobs = logprobs if entropy_grad else logprobs.detach()
        return chosen, -torch.linalg.vecdot(logprobs.exp(), logprobs)[chunk_places]

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(states.device)

    is_scaled = (temperatures != 1).any()
    budget = CPU_CHUNK_LOGITS if states.device.type == "cpu" else GPU_CHUNK_LOGITS
    size = max(1, budget // policy.transformer.config.get_text_config().vocab_size)
    levels, level_numbers = np.unique(temperatures, return_inverse=True)
    pairs, numbers = np.unique(places * len(levels) + level_numbers, return_inverse=True)
    distinct, divisors = pairs // len(levels), on_device(levels[pairs % len(levels), None].astype(np.float32))
    order = np.argsort(numbers, kind="stable")
    by_chunk = np.split(order, np.searchsorted(numbers[order], np.arange(size, len(distinct), size)))
    results = [
        checkpoint(
            score,
            chunk,
            temperature,
            on_device(numbers[tokens] % size),
            on_device(targets[tokens]),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        for chunk, temperature, tokens in zip(
            states[on_device(distinct)].split(size), divisors.split(size), by_chunk, strict=True
        )
    ]
    restore = on_device(np.argsort(order))
    logprobs, entropies = (torch.cat(parts)[restore] for parts in zip(*results, strict=True))
    return logprobs, entropies
