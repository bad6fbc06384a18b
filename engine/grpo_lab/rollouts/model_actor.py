"""The actor that samples from a model, in one process or across the ranks of a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

from grpo_lab.config.sections import Decoding, Sampling
from grpo_lab.core.messages import Reply
from grpo_lab.distributed.process_group import ProcessGroup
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


class Actors:
    """The policy in training as an actor: its groups are sampled by all ranks, each group whole on one."""

    def __init__(self, policy: Policy, sampling: Sampling, process_group: ProcessGroup) -> None:
        self.policy, self.sampling, self.process_group = policy, sampling, process_group
        self.sampler: Sampler = OwnSampler(policy)
        # Which ranks get each share of the requests. Ranks that hold one vLLM engine between them get the same.
        self.replicas = [[rank] for rank in range(process_group.size)]
        self._waves, self._scratches = count(), dict[int, dict[str, Any]]()
        process_group.services["sample"] = self._serve

    def at(self, temperature: float, **changes: float) -> Actor:
        decoding = Decoding.of(self.sampling.model_copy(update=changes | {"temperature": temperature}))
        if self.process_group.size == 1:
            return model_actor(self.policy, decoding, self.sampler)
        return lambda requests: self._share_out(requests, decoding)

    def _share_out(self, requests: Sequence[Request], decoding: Decoding) -> list[Response]:
        scratch = requests[0].scratch
        wave = None if scratch is None else scratch.setdefault("wave", next(self._waves))
        jobs: list[Any] = [None] * self.process_group.size
        for place, replica in enumerate(self.replicas):
            # A group goes to the same rank at each turn, where its keys and values are. Episodes stay here.
            own: list[Any] = [each for each in requests if each.group % len(self.replicas) == place]
            own = [each._replace(episode=SimpleNamespace(task=each.episode.task), scratch=None) for each in own]
            for rank in replica:
                jobs[rank] = (own, decoding, wave)
        results = self.process_group.call("sample", jobs)
        answers = [iter(results[replica[0]]) for replica in self.replicas]
        return [next(answers[each.group % len(self.replicas)]) for each in requests]

    def end_episodes(self) -> None:
        self._scratches = {}

    def _serve(self, job: tuple[list[Request], Decoding, int | None] | None) -> Sequence[Response]:
        if not (job and job[0]):
            return []
        requests, decoding, wave = job
        self._scratches = {} if wave is None else {wave: self._scratches.get(wave, {})}
        scratch = next(iter(self._scratches.values()), None)
        return model_actor(self.policy, decoding, self.sampler)([each._replace(scratch=scratch) for each in requests])
