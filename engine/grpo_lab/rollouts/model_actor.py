"""The actor that samples from a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from grpo_lab.config.sections import Decoding
from grpo_lab.core.messages import Reply
from grpo_lab.models.chunks import Chunks
from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.policy import Policy
from grpo_lab.models.sampler import ends_at_stop_string, sample, why_no_room
from grpo_lab.rollouts.collector import Actor, Request, Response


class Drawn(NamedTuple):
    ids: list[int]
    logprobs: Sequence[float] = ()


Sampler = Callable[[Sequence[Sequence[int]], Sequence[int], Decoding, PrefixCache | None], list[Drawn]]


class OwnSampler:
    """Each row has its own seed, so fewer rows at a time give the same samples."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.chunks = policy, Chunks()

    def __call__(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[int], decoding: Decoding, cache: PrefixCache | None
    ) -> list[Drawn]:
        def draw() -> list[Drawn]:
            affordable = None if self.chunks.most_rows else cache
            return [
                Drawn(ids)
                for part in self.chunks.split(len(prompts))
                for ids in sample(self.policy, prompts[part], seeds[part], decoding, cache=affordable)
            ]

        return self.chunks.retrying(len(prompts), draw)


def model_actor(policy: Policy, decoding: Decoding, sampler: Sampler | None = None) -> Actor:
    encoder, draw = policy.encoder, sampler or OwnSampler(policy)

    def act(requests: Sequence[Request]) -> list[Response]:
        prompts: list[list[int]] = []
        for _, alike in groupby(requests, lambda each: (each.prompt, [reply.ids for reply in each.earlier])):
            first, *others = alike
            prompts += [encoder.encode_prompt(first.prompt, first.earlier)] * (1 + len(others))
        decodings = [decoding.for_task(request.episode.task) for request in requests]
        responses = [
            Response(Reply(""), no_room=why_no_room(policy, len(ids), own))
            for ids, own in zip(prompts, decodings, strict=True)
        ]
        scratch = requests[0].scratch
        cache = None if scratch is None else scratch.setdefault("cache", PrefixCache())
        fitting = [row for row, response in enumerate(responses) if not response.no_room]
        for own in dict.fromkeys(decodings[row] for row in fitting):
            rows = [row for row in fitting if decodings[row] == own]
            seeds = [requests[row].seed for row in rows]
            drawn = draw([prompts[row] for row in rows], seeds, own, cache)
            for row, (ids, logprobs) in zip(rows, drawn, strict=True):
                prompt = requests[row].prompt
                reply = encoder.decode_reply(ids, encoder.opening(prompt, prompts[row])).after(prompt)
                if ends_at_stop_string(policy, ids, own):
                    reply = replace(reply, finished=True)
                responses[row] = Response(reply, prompts[row], ids, own.temperature, logprobs=logprobs)
        if cache:
            cache.end_turn()
        return responses

    return act
