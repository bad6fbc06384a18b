"""The workload as a person's own environment."""

from collections.abc import Mapping

from benchmarks import workload
from grpo_lab import Environment, Episode, Image, Layer, Outcome, Prompt, Reply


class Turns(Episode):
    def __init__(self, shape: workload.Shape, seed: int) -> None:
        self.shape, self.seed, self.turns, self.text = shape, seed, 0, workload.prompt(shape, seed)

    @property
    def done(self) -> bool:
        return self.turns == self.shape.turns

    def observe(self) -> Prompt:
        if not self.shape.has_image:
            return self.text
        parts = [{"type": "image", "image": Image.of(workload.picture(self.seed))}, {"type": "text", "text": self.text}]
        return [{"role": "user", "content": parts}]

    def step(self, reply: Reply) -> Outcome:
        self.turns += 1
        self.text += reply.text + workload.observation(self.shape, reply.text)
        return Outcome({"arbitrary": workload.reward(reply.text)}, reply.text)


class Workload(Environment):
    @property
    def layers(self) -> Mapping[str, Layer]:
        return {"arbitrary": Layer(1.0, "A checksum of the reply.")}

    def reset(self, seed: int) -> Episode:
        return Turns(workload.Shape(**self.options), seed)
