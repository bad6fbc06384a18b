"""The actor that samples from a model, in one process or across the ranks of a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

from grpo_lab.config.sections import Decoding, Sampling
from grpo_lab.core.messages import Reply
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.models.chunks import Chunks
from grpo_lab.models.encoding import Encoder
from grpo_lab.models.fast.prefix_cache import PrefixCache
from grpo_lab.models.policy import Policy
from grpo_lab.models.sampler import ends_at_stop_string, sample, why_no_room
from grpo_lab.rollouts.collector import Actor, Request, Response


class Completion(NamedTuple):
    ids: list[int]
    logprobs: Sequence[float] = ()  # from a sampler whose probabilities are not the trainer's


Sampler = Callable[[Sequence[Sequence[int]], Sequence[int], Decoding, PrefixCache | None], list[Completion]]


class NativeSampler:
    """Each row has its own seed, so fewer rows at a time give the same samples."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.chunks = policy, Chunks()

    def __call__(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[int], decoding: Decoding, cache: PrefixCache | None
    ) -> list[Completion]:
        def draw() -> list[Completion]:
            affordable = None if self.chunks.most_rows else cache  # no cache once memory has run out
            completions = []
            for part in self.chunks.split(len(prompts)):
                completions += sample(self.policy, prompts[part], seeds[part], decoding, cache=affordable)
            return [Completion(ids) for ids in completions]

        return self.chunks.retrying(len(prompts), draw)


def model_actor(policy: Policy, decoding: Decoding, sampler: Sampler | None = None) -> Actor:
    """Encodes the requests' prompts, samples a completion for each that fits the context, and decodes the replies."""
    encoder = policy.encoder
    generate = sampler or NativeSampler(policy)

    def act(requests: Sequence[Request]) -> list[Response]:
        prompts = _encode_prompts(encoder, requests)
        scratch = requests[0].scratch
        cache = None if scratch is None else scratch.setdefault("cache", PrefixCache())

        responses = []
        by_decoding: dict[Decoding, list[int]] = {}  # a task may have sampling settings of its own
        for row, request in enumerate(requests):
            settings = decoding.for_task(request.episode.task)
            no_room = why_no_room(policy, len(prompts[row]), settings)
            responses.append(Response(Reply(""), no_room=no_room))
            if not no_room:
                by_decoding.setdefault(settings, []).append(row)

        for settings, rows in by_decoding.items():
            seeds = [requests[row].seed for row in rows]
            completions = generate([prompts[row] for row in rows], seeds, settings, cache)
            for row, (ids, logprobs) in zip(rows, completions, strict=True):
                prompt = requests[row].prompt
                reply = encoder.decode_reply(ids, encoder.opening(prompt, prompts[row])).after(prompt)
                if ends_at_stop_string(policy, ids, settings):
                    reply = replace(reply, finished=True)
                responses[row] = Response(reply, prompts[row], ids, settings.temperature, logprobs=logprobs)
        if cache:
            cache.end_turn()
        return responses

    return act


def _encode_prompts(encoder: Encoder, requests: Sequence[Request]) -> list[list[int]]:
    """A group's equal prompts are encoded once."""
    prompts, previous = [], None
    for request in requests:
        history = (request.prompt, [reply.ids for reply in request.earlier])
        if history != previous:
            ids, previous = encoder.encode_prompt(request.prompt, request.earlier), history
        prompts.append(ids)
    return prompts


class Actors:
    """The policy in training as an actor: its groups are sampled by all ranks, each group whole on one."""

    def __init__(self, policy: Policy, sampling: Sampling, process_group: ProcessGroup) -> None:
        self.policy, self.sampling, self.process_group = policy, sampling, process_group
        self.sampler: Sampler = NativeSampler(policy)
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
