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
        responses = [Response(Reply(""), no_room=why_no_room(policy, len(ids), decoding)) for ids in prompts]
        rows = [row for row, response in enumerate(responses) if not response.no_room]
        if rows:
            scratch = requests[0].scratch
            cache = None if scratch is None else scratch.setdefault("cache", PrefixCache())
            seeds = [requests[row].seed for row in rows]
            completions = sample(policy, [prompts[row] for row in rows], seeds, decoding, cache=cache)
            for row, ids in zip(rows, completions, strict=True):
                reply = encoder.decode_reply(ids, encoder.opening(prompts[row])).after(requests[row].prompt)
                responses[row] = Response(reply, prompts[row], ids)
        return responses

    return act
