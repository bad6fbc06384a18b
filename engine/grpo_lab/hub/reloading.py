"""Reloading an export with the plain libraries, and comparing it with the trained policy.

All of it is in fp32 on the CPU: bf16's own noise would hide a small update, and training has first call on a GPU.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from grpo_lab.core.errors import WorkError
from grpo_lab.core.messages import images_of, prompt_text
from grpo_lab.hub.example_prompt import example_prompt
from grpo_lab.hub.manifest import Fidelity
from grpo_lab.hub.snippet import Base, loading_code, model_code, prompt_code, reader_name
from grpo_lab.models.adapters import with_adapter
from grpo_lab.models.encoding import Encoder, load_encoder
from grpo_lab.models.loading import load_base, load_model_config
from grpo_lab.models.quantization import stored_quantization
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.choices import choose
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.runs.run import Run

PROMPT_CHARACTERS = 300
REPLY_TOKENS = 64


def load_plainly(encoder: Encoder, base: Base, dtype: str) -> Any:
    return _run(model_code(encoder, base, dtype), transformers=transformers)["model"]


def _rollout_of(run: Run, step: int) -> tuple[str, str, bool]:
    """A prompt, its reply, and whether it has an image."""
    group = (step_rollouts(run, step) or {})["groups"][0]
    return group["prompt"], group["rollouts"][0]["replies"][0]["text"], "images" in group


def _first_problem(run: Run) -> tuple[str, str, bool]:
    """The same for the start, which has no rollouts."""
    with closing(Task(run.config)) as task:
        env = task.prepare(quick=True).env
        with closing(env.replay(env.problem("train", (env.demonstrated() or [0])[0]))) as episode:
            prompt = episode.observe()
            return prompt_text(prompt), env.demonstration(episode) or "", bool(images_of(prompt))


class Probe:
    """The trained policy's logits on a prompt and a reply from its training. One model is in memory at a time."""

    def __init__(self, run: Run, step: int, weights: Path) -> None:
        config = run.config
        encoder = load_encoder(config.model, config.model_revision).with_template(config.env.template_arguments)
        self.encoder = encoder
        stored = stored_quantization(load_model_config(config.model, config.model_revision))
        self.base = Base(config.model, config.model_revision, config.quantization, stored)
        prompt, reply, self.has_image = _rollout_of(run, step) if step else _first_problem(run)
        self._code = prompt_code(encoder, example_prompt(config, self.has_image, prompt[-PROMPT_CHARACTERS:]))
        self._inputs = self._read(encoder.images.processor if encoder.images else encoder.tokenizer)
        room = (encoder.context_length or 2**20) - self._inputs["input_ids"].shape[1]
        self._reply = torch.tensor([encoder.encode_reply(reply)[: min(REPLY_TOKENS, room)]], dtype=torch.long)
        self._expected = self._logits(_as_trained(run, weights))
        start = choose(run, "start" if step else "base")
        start_weights = start.adapter if start.model == config.model else start.model
        self._effect = self._distance(_as_trained(run, start_weights))

    def fidelity_of(self, source: str, base: Base | None) -> Fidelity:
        loaded = _run(loading_code(self.encoder, source, base, "float32"))
        model, reader = loaded["model"], loaded[reader_name(self.encoder)]
        if not torch.equal(self._read(reader)["input_ids"], self._inputs["input_ids"]):
            raise WorkError("The exported tokenizer reads a prompt differently from the run's, so nothing was kept.")
        return Fidelity(tokens=len(self._expected), logit_error=self._distance(model), training_effect=self._effect)

    def overflows(self, source: str) -> bool:
        """When it computes in the type that it is stored in, as it will for whoever loads it."""
        return not self._logits(load_plainly(self.encoder, Base(source), "auto")).isfinite().all()

    def _read(self, reader: Any) -> Any:
        return _run(self._code, **{reader_name(self.encoder): reader})["inputs"]

    def _distance(self, model: Any) -> float:
        return (self._logits(model) - self._expected).abs().max().item()

    @torch.no_grad()
    def _logits(self, model: Any) -> Tensor:
        """[tokens, vocabulary]."""
        inputs = dict(self._inputs)
        following = {
            "input_ids": self._reply,
            "attention_mask": torch.ones_like(self._reply),
            "mm_token_type_ids": torch.zeros_like(self._reply),
        }
        inputs.pop("token_type_ids", None)
        inputs |= {name: torch.cat([inputs[name], more], dim=1) for name, more in following.items() if name in inputs}
        return model(**inputs, use_cache=False).logits[0]


def _as_trained(run: Run, weights: Path | str | None) -> Any:
    config = run.config
    if config.lora.all_weights and weights:
        return load_base(str(weights), "cpu", "fp32").model
    base = load_base(config.model, "cpu", "fp32", config.quantization, config.model_revision)
    return (with_adapter(base, weights) if weights else base).model


def _run(code: str, **names: Any) -> dict[str, Any]:
    exec(code, names)
    return names
