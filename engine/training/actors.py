"""The policy in training as an actor: its groups are sampled by all ranks, each group whole on one."""

from collections.abc import Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

from engine.backends.team import Team
from engine.config_sections import Sampling
from engine.models.decoding import Decoding
from engine.models.policy import Policy
from engine.rollouts.collector import Actor, Request, Response
from engine.rollouts.model_actor import OwnSampler, Sampler, model_actor


class Actors:
    def __init__(self, policy: Policy, sampling: Sampling, team: Team) -> None:
        self.policy, self.sampling, self.team = policy, sampling, team
        self.sampler: Sampler = OwnSampler(policy)
        # Which ranks get each share of the requests. Ranks that hold one vLLM engine between them get the same.
        self.crews = [[rank] for rank in range(team.size)]
        self._waves, self._scratches = count(), dict[int, dict[str, Any]]()
        team.services["sample"] = self._serve

    def at(self, temperature: float, **changes: float) -> Actor:
        decoding = Decoding.of(self.sampling.model_copy(update=changes | {"temperature": temperature}))
        if self.team.size == 1:
            return model_actor(self.policy, decoding, self.sampler)
        return lambda requests: self._share_out(requests, decoding)

    def _share_out(self, requests: Sequence[Request], decoding: Decoding) -> list[Response]:
        scratch = requests[0].scratch
        wave = None if scratch is None else scratch.setdefault("wave", next(self._waves))
        jobs: list[Any] = [None] * self.team.size
        for place, crew in enumerate(self.crews):
            # A group goes to the same rank at each turn, where its keys and values are. Episodes stay here.
            own: list[Any] = [each for each in requests if each.group % len(self.crews) == place]
            own = [each._replace(episode=SimpleNamespace(task=each.episode.task), scratch=None) for each in own]
            for rank in crew:
                jobs[rank] = (own, decoding, wave)
        results = self.team.call("sample", jobs)
        answers = [iter(results[crew[0]]) for crew in self.crews]
        return [next(answers[each.group % len(self.crews)]) for each in requests]

    def end_episodes(self) -> None:
        self._scratches = {}

    def _serve(self, job: tuple[list[Request], Decoding, int | None] | None) -> Sequence[Response]:
        if not (job and job[0]):
            return []
        requests, decoding, wave = job
        self._scratches = {} if wave is None else {wave: self._scratches.get(wave, {})}
        scratch = next(iter(self._scratches.values()), None)
        return model_actor(self.policy, decoding, self.sampler)([each._replace(scratch=scratch) for each in requests])
