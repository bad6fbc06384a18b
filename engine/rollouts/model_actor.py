"""The actor that samples from a model."""

from collections.abc import Sequence
from itertools import groupby

from engine.envs.contract import Reply
from engine.models.decoding import Decoding
from engine.models.policy import Policy
from engine.models.prefix_cache import PrefixCache
from engine.models.sampler import sample, why_no_room
from engine.rollouts.collector import Actor, Request, Response


def model_actor(policy: Policy, decoding: Decoding) -> Actor:
    encoder = policy.encoder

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
            for row, ids in zip(
                rows, sample(policy, [prompts[row] for row in rows], seeds, own, cache=cache), strict=True
            ):
                reply = encoder.decode_reply(ids, encoder.opening(prompts[row])).after(requests[row].prompt)
                responses[row] = Response(reply, prompts[row], ids, own.temperature)
        if cache:
            cache.end_turn()
        return responses

    return act
