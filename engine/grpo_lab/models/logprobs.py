"""Log-probabilities and entropies of completions, for the loss, the reference and the warm start."""

import inspect
from collections.abc import Callable, Sequence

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
    lengths = [len(completion) for completion in completions]
    if policy.fast:
        states, indices, head = _forward_shared(policy, rows, lengths, cache)
    else:
        states, indices, head = _forward_plain(policy, rows, lengths)

    # From here on, one entry for each completion token.
    targets = np.concatenate([np.asarray(completion, dtype=np.int64) for completion in completions])
    temperatures = np.repeat(np.broadcast_to(temperature, len(rows)), lengths)
    flat = _score_in_chunks(policy, states, head, np.concatenate(indices), targets, temperatures, entropy_grad)
    logprobs, entropies = (pad_sequence(list(values.split(lengths)), batch_first=True) for values in flat)
    return logprobs, entropies


def _forward_shared(
    policy: Policy, rows: Rows, lengths: list[int], cache: PrefixCache | None
) -> tuple[Tensor, list[Ints], Head]:
    """Hidden states, the indices among them of each row's last `length` tokens, and the output head."""
    tree = build_tree(rows)
    indices = [path[len(path) - length :] for path, length in zip(tree.paths, lengths, strict=True)]
    cached = cache.lookup(tree, np.concatenate(indices)) if cache else None
    states = tree_forward(policy, tree, cached=cached)
    if cached:
        indices = [cached.index_among_uncached(nodes) for nodes in indices]
    return states, indices, projection(states.dtype, policy.transformer.get_output_embeddings())


def _forward_plain(policy: Policy, rows: Rows, lengths: list[int]) -> tuple[Tensor, list[Ints], Head]:
    """The same through the model's own forward, whose states are the logits already."""
    # Padding on the right leaves every real token's position and context as they are alone.
    batch = policy.encoder.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    width = max(map(len, rows))
    needed = width - min(len(row) - length for row, length in zip(rows, lengths, strict=True))
    can_skip = "logits_to_keep" in inspect.signature(policy.transformer.forward).parameters
    options = {"logits_to_keep": needed} if can_skip else {}
    logits = policy.model(**batch.to(policy.device), use_cache=False, **options).logits
    kept = logits.shape[1]
    indices = []
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        columns = np.arange(len(row) - length, len(row)) - (width - kept)
        indices.append(number * kept + columns)
    return logits.flatten(0, 1), indices, torch.nn.Identity()


def _score_in_chunks(
    policy: Policy,
    states: Tensor,
    head: Head,
    indices: Ints,
    targets: Ints,
    temperatures: np.ndarray,
    entropy_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Each distinct state and temperature goes through the head once, and only one chunk's logits exist at a time."""

    def score(
        chunk: Tensor, temperature: Tensor, chunk_indices: Tensor, chunk_targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = head(chunk) / temperature if is_scaled else head(chunk)
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        del logits  # or they would be held while the entropies are worked out
        chosen = logprobs[chunk_indices, chunk_targets]  # the backward pass repeats no more than it needs
        logprobs = logprobs if entropy_grad else logprobs.detach()
        return chosen, -torch.linalg.vecdot(logprobs.exp(), logprobs)[chunk_indices]

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(states.device)

    is_scaled = (temperatures != 1).any()
    budget = CPU_CHUNK_LOGITS if states.device.type == "cpu" else GPU_CHUNK_LOGITS
    size = max(1, budget // policy.transformer.config.get_text_config().vocab_size)

    # The distinct (state, temperature) pairs, each coded as one integer, and the pair of each token.
    levels, token_levels = np.unique(temperatures, return_inverse=True)
    pairs, token_pairs = np.unique(indices * len(levels) + token_levels, return_inverse=True)
    pair_temperatures = on_device(levels[pairs % len(levels), None].astype(np.float32))
    pair_states = states[on_device(pairs // len(levels))]

    # The tokens in the order of their pairs, cut where the chunks of pairs end.
    order = np.argsort(token_pairs, kind="stable")
    chunk_tokens = np.split(order, np.searchsorted(token_pairs[order], np.arange(size, len(pairs), size)))
    chunks = zip(pair_states.split(size), pair_temperatures.split(size), chunk_tokens, strict=True)
    logprobs, entropies = [], []
    for chunk, temperature, tokens in chunks:
        inputs = (chunk, temperature, on_device(token_pairs[tokens] % size), on_device(targets[tokens]))
        logprob, entropy = checkpoint(score, *inputs, use_reentrant=False, preserve_rng_state=False)
        logprobs.append(logprob)
        entropies.append(entropy)

    restore = on_device(np.argsort(order))
    return torch.cat(logprobs)[restore], torch.cat(entropies)[restore]
