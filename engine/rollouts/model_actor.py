"""The actor that samples from a model."""

from collections.abc import Sequence
from itertools import groupby

from engine.models.decoding import Decoding
from engine.models.policy import Policy
from engine.models.sampler import sample
from engine.rollouts.collector import Actor, Request, Response


def model_actor(policy: Policy, decoding: Decoding) -> Actor:
    def act(requests: Sequence[Request]) -> list[Response]:
        prompts: list[list[int]] = []
        for prompt, same in groupby(request.prompt for request in requests):
            prompts += [policy.encoder.encode_prompt(prompt)] * len(list(same))
        completions = sample(policy, prompts, [request.seed for request in requests], decoding)
        return [
            Response(policy.encoder.decode_reply(completion, policy.encoder.opening(prompt)), prompt, completion)
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    return act
