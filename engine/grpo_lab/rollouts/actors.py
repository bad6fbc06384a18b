"""The policy in training as an actor: its groups are sampled by all ranks, each group whole on one."""

from collections.abc import Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

from grpo_lab.config.sections import Decoding, Sampling
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.collector import Actor, Request, Response
from grpo_lab.rollouts.model_actor import OwnSampler, Sampler, model_actor


class Actors:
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
