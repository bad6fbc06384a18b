"""The models that the inference process holds: each base once, with its adapters over the same weights."""

import threading
from collections.abc import Callable
from functools import lru_cache

import torch

from engine.models.adapters import with_adapter
from engine.models.devices import choose_device, total_memory
from engine.models.loading import load_base
from engine.models.policy import Policy
from engine.runs.choices import ModelChoice

GPU_SHARE_WHILE_TRAINING = 0.15
ALL_THREADS = torch.get_num_threads()
_loading = threading.Lock()


def policy_for(choice: ModelChoice, training: bool) -> Policy:
    # Spinning threads that compete with a run for cores would slow both many times over.
    torch.set_num_threads(1 if training else ALL_THREADS)
    with _loading:
        device = choose_device(choice.device)
        key = (choice.model, device.type, choice.precision, choice.quantization, training and device.type == "cuda")
        return _base(*key)(choice).with_template(choice.template_arguments)


@lru_cache(maxsize=2)
def _base(
    model: str, device: str, precision: str, quantization: str, spare_the_gpu: bool
) -> Callable[[ModelChoice], Policy]:
    """Returns the base's own cache of adapters, so that they leave memory together."""
    base = load_base(model, "cpu" if spare_the_gpu else device, precision, quantization)
    if spare_the_gpu:
        room = GPU_SHARE_WHILE_TRAINING * total_memory(torch.device(device))
        if base.model.get_memory_footprint() <= room:
            base = load_base(model, device, precision, quantization)
    kept = lru_cache(maxsize=8)(lambda adapter: with_adapter(base, adapter))

    def adapted(choice: ModelChoice) -> Policy:
        if choice.adapter and choice.from_elsewhere:  # which may change under its name, so it is never kept
            return with_adapter(base, choice.adapter, check_base=choice.check_base)
        return kept(choice.adapter) if choice.adapter else base

    return adapted
