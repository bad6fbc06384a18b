"""Sampling completions. Each row has its own seed, so its tokens do not depend on the rest of the batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from random import Random

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.models.devices import total_memory
from grpo_lab.models.fast.decoder import SharedPrefixDecoder, bytes_per_token
from grpo_lab.models.fast.graphed_decoder import GraphedDecoder, is_worth_recording
from grpo_lab.models.fast.lean_layer import fixed_weights
from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.fast.prefix_tree import common_prefix_length
from grpo_lab.models.policy import Policy

MAX_ROWS = 256
CPU_BATCH_TOKENS = 16_384
GPU_BATCH_TOKENS = 65_536
MAX_PADDING = 2  # times the budget
MEMORY_SHARE = 0.2  # for a batch's keys and values
Listener = Callable[[list[list[int]]], None]


@fixed_weights()
def sample(
    policy: Policy,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    decoding: Decoding,
    on_token: Listener | None = None,
    cache: PrefixCache | None = None,
) -> list[list[int]]:
    """A completion for each prompt, with its end token if it reached one. `on_token` sees them grow."""
    reason = why_no_room(policy, max(map(len, prompts)), decoding)
    if reason:
        raise InputError(reason)
    generation = _Generation(policy, prompts, seeds, decoding, on_token)
    decode = partial(_decode_shared, cache=cache) if policy.fast else _decode_plain
    budget = CPU_BATCH_TOKENS if policy.device.type == "cpu" else GPU_BATCH_TOKENS
    prefix_length = 0
    if policy.fast:
        prefix_length = common_prefix_length(prompts)
        budget = min(budget, int(MEMORY_SHARE * total_memory(policy.device) / bytes_per_token(policy)))
    with _without_checkpointing(policy):
        for rows in _batches(prompts, prefix_length, decoding.max_new_tokens, budget):
            decode(policy, [prompts[row] for row in rows], rows, generation)
    return generation.completions


@contextmanager
def _without_checkpointing(policy: Policy) -> Iterator[None]:
    """In training mode it turns transformers' cache off, and reads random state that no CUDA graph can record."""
    if not (policy.model.training and policy.transformer.is_gradient_checkpointing):
        yield
        return
    policy.model.eval()
    try:
        yield
    finally:
        policy.model.train()


def why_no_room(policy: Policy, prompt_tokens: int, decoding: Decoding) -> str | None:
    context = policy.encoder.context_length
    if not context or prompt_tokens + decoding.max_new_tokens <= context:
        return None
    return (
        f"A prompt of {prompt_tokens} tokens and a reply of up to {decoding.max_new_tokens} do not fit the model's "
        f"context of {context}. Shorten the prompt or lower sampling.max_completion_length."
    )


def ends_at_stop_string(policy: Policy, ids: Sequence[int], decoding: Decoding) -> bool:
    """Whether the last token completes one, given that no earlier token did. It may run on past the string's end."""
    if not decoding.stop_strings:
        return False
    # A token has at least a byte. One more is taken, as decoding may strip the first one's space.
    reach = max(len(stop.encode()) for stop in decoding.stop_strings) + 1
    ending = policy.encoder.tokenizer.decode(ids[-reach:])
    return any(stop in ending for stop in decoding.stop_strings)


def _batches(prompts: Sequence[Sequence[int]], prefix_length: int, new_tokens: int, budget: int) -> Iterator[list[int]]:
    """Row numbers, in batches of bounded memory that keep a prompt's rows together. The common prefix counts once."""
    batch: list[int] = []
    tokens, lengths = prefix_length, list[int]()
    for prompt, numbered in groupby(enumerate(prompts), key=lambda pair: pair[1]):
        rows = [row for row, _ in numbered]
        length = len(prompt) - prefix_length
        cost = length + len(rows) * new_tokens
        padded = (len(lengths) + 1) * max([length, *lengths])  # each prompt takes the room of the longest
        if batch and (tokens + cost > budget or padded > MAX_PADDING * budget or len(batch) + len(rows) > MAX_ROWS):
            yield batch
            batch, tokens, lengths = [], prefix_length, []
        batch += rows
        lengths.append(length)
        tokens += cost
    yield batch


class _Generation:
    """Turns logits into each row's next token, and keeps the completions."""

    def __init__(
        self,
        policy: Policy,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[int],
        decoding: Decoding,
        on_token: Listener | None,
    ) -> None:
        self.policy = policy
        self.stop_ids = policy.encoder.stop_ids
        self.decoding = decoding
        self.on_token = on_token
        self.randoms = [Random(seed) for seed in seeds]
        self.completions: list[list[int]] = [[] for _ in seeds]
        self.ended: set[int] = set()
        self.prompt_tokens: list[list[int]] = []  # each once, for the repetition penalty
        if decoding.repetition_penalty != 1:  # an image's tokens are negative, and never drawn
            self.prompt_tokens = [[token for token in set(prompt) if token >= 0] for prompt in prompts]

    def is_running(self, row: int) -> bool:
        return row not in self.ended

    def next_tokens(self, logits: Tensor, identical_rows: list[list[int]]) -> Tensor:
        """Each row of logits serves a list of rows whose prompts and tokens so far are the same."""
        width = max(map(len, identical_rows))
        uniforms = []
        for rows in identical_rows:
            padding = [0.0] * (width - len(rows))
            uniforms.append([self.randoms[row].random() for row in rows] + padding)
        if self.prompt_tokens:
            logits = self._with_penalty(logits, [rows[0] for rows in identical_rows])
        tokens = choose(logits, uniforms, self.decoding)
        for rows, chosen in zip(identical_rows, tokens.tolist(), strict=True):
            for row, token in zip(rows, chosen, strict=False):
                if self.is_running(row):
                    self._append(row, token)
        if self.on_token:
            self.on_token(self.completions)
        return tokens

    def _append(self, row: int, token: int) -> None:
        completion = self.completions[row]
        completion.append(token)
        is_full = len(completion) == self.decoding.max_new_tokens
        if is_full or token in self.stop_ids or ends_at_stop_string(self.policy, completion, self.decoding):
            self.ended.add(row)

    def _with_penalty(self, logits: Tensor, rows: list[int]) -> Tensor:
        seen = [self.prompt_tokens[row] + self.completions[row] for row in rows]
        width = max(map(len, seen))
        padded = [tokens + tokens[:1] * (width - len(tokens)) for tokens in seen]  # a token is penalised only once
        penalise = RepetitionPenaltyLogitsProcessor(float(self.decoding.repetition_penalty))
        return penalise(torch.tensor(padded, device=logits.device), logits.float())


def choose(logits: Tensor, uniforms: list[list[float]], decoding: Decoding) -> Tensor:
    """Inverse-CDF sampling: a token for each of a row's uniform numbers in [0, 1)."""
    if decoding.temperature == 0:
        return logits.argmax(dim=1, keepdim=True).expand(-1, len(uniforms[0]))
    scores = logits.float() / decoding.temperature
    if decoding.top_k:
        scores = TopKLogitsWarper(decoding.top_k)(None, scores)
    if decoding.top_p < 1:
        scores = TopPLogitsWarper(decoding.top_p)(None, scores)
    if decoding.min_p:
        scores = MinPLogitsWarper(decoding.min_p)(None, scores)
    cumulative = scores.softmax(dim=1).cumsum_(dim=1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise FloatingPointError("the model's output is not a number")
    # In (0, total], so the first token to reach it has some probability.
    shares = torch.tensor([[1 - uniform for uniform in row] for row in uniforms], device=logits.device)
    return torch.searchsorted(cumulative, totals * shares)


def _decode_shared(
    policy: Policy, prompts: list[Sequence[int]], rows: list[int], generation: _Generation, cache: PrefixCache | None
) -> None:
    """The fast path. Identical rows share one row of the decoder, a slot, until their tokens differ."""
    by_prompt: dict[tuple[int, ...], list[int]] = {}
    for prompt, row in zip(prompts, rows, strict=True):
        by_prompt.setdefault(tuple(prompt), []).append(row)

    decoder: SharedPrefixDecoder
    max_new_tokens = generation.decoding.max_new_tokens
    if is_worth_recording(policy.device, max_new_tokens):
        # A CUDA graph's shapes are fixed, so each row has a slot of its own from the start.
        slots, slot_prompts = [], []
        for number, prompt_rows in enumerate(by_prompt.values()):
            slots += [[row] for row in prompt_rows]
            slot_prompts += [number] * len(prompt_rows)
        decoder = GraphedDecoder(policy, list(by_prompt), cache, slot_prompts, max_new_tokens)
    else:
        slots = list(by_prompt.values())
        decoder = SharedPrefixDecoder(policy, list(by_prompt), cache, len(rows))

    while True:
        generation.next_tokens(decoder.logits(), slots)
        branches: dict[tuple[int, int], list[int]] = {}  # the running rows, by their slot and their new token
        ended: dict[int, list[int]] = {}  # by slot, the tokens that went through the model
        for slot, slot_rows in enumerate(slots):
            for row in slot_rows:
                completion = generation.completions[row]
                if generation.is_running(row):
                    branches.setdefault((slot, completion[-1]), []).append(row)
                else:
                    ended[slot] = completion[:-1]
        decoder.remember(ended)
        if not branches:
            return

        order = _with_fewest_moves(list(branches))
        parents = [slot for slot, _ in order]
        if parents != list(range(len(slots))):
            decoder.keep_rows(parents)
        slots = [branches[branch] for branch in order]
        decoder.advance(torch.tensor([token for _, token in order], device=policy.device))


def _with_fewest_moves(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Orders (slot, token) pairs so that one branch of each slot stays there, and the others fill the gaps."""
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying.get(slot) or next(moving) for slot in range(len(branches))]


def _decode_plain(policy: Policy, prompts: list[Sequence[int]], rows: list[int], generation: _Generation) -> None:
    """Through transformers' `generate`, which is left no choice but the token sampled here."""

    def force_sampled_token(input_ids: Tensor, logits: Tensor) -> Tensor:
        tokens = generation.next_tokens(logits, [[row] for row in rows])
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0.0)

    def have_ended(input_ids: Tensor, logits: Tensor) -> Tensor:
        return torch.tensor([not generation.is_running(row) for row in rows], device=input_ids.device)

    tokenizer = policy.encoder.tokenizer
    batch = tokenizer.pad({"input_ids": [list(ids) for ids in prompts]}, padding_side="left", return_tensors="pt")
    settings = GenerationConfig(
        max_new_tokens=generation.decoding.max_new_tokens,
        eos_token_id=sorted(generation.stop_ids),
        pad_token_id=tokenizer.pad_token_id,
        disable_compile=True,
    )
    policy.model.generate(
        **batch.to(policy.device),
        generation_config=settings,
        logits_processor=[force_sampled_token],
        stopping_criteria=[have_ended],
    )
