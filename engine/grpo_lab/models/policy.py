"""A loaded model, with or without an adapter, and what is needed to sample from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from grpo_lab.models.encoding import Encoder
from grpo_lab.models.fast.attention import language_model
from grpo_lab.models.fast.lean_layer import use_lean_layers
from grpo_lab.models.vision import Vision


@dataclass(frozen=True)
class Policy:
    model: PreTrainedModel | PeftModel
    encoder: Encoder
    plain_reason: str | None  # why the fast path cannot serve this model exactly, if it cannot
    vision: Vision | None = None
    master: PreTrainedModel | None = None  # when all weights are trained: in fp32, with `model` as its working copy
    revision: str | None = None  # of the base model on the Hub

    def __post_init__(self) -> None:
        if self.fast:
            use_lean_layers(language_model(self.transformer))

    @property
    def fast(self) -> bool:
        return self.plain_reason is None

    @property
    def transformer(self) -> PreTrainedModel:
        """The model beneath PEFT's wrapper, with the adapter's layers still in it."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def trained_model(self) -> PreTrainedModel | PeftModel:
        """The one that the optimiser changes."""
        return self.master or self.model

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    def with_template(self, arguments: Mapping[str, Any]) -> "Policy":
        return replace(self, encoder=self.encoder.with_template(arguments))
