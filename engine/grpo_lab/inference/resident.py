"""The models that the inference process holds: each base once, with its adapters over the same weights."""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch

from grpo_lab.core.fingerprints import model_files, stamp
from grpo_lab.models.adapters import with_adapter
from grpo_lab.models.devices import choose_device, total_memory
from grpo_lab.models.encoding import load_encoder
from grpo_lab.models.loading import load_base
from grpo_lab.models.policy import Policy
from grpo_lab.runs.choices import ModelChoice
from grpo_lab.runs.provenance import check_base
from grpo_lab.runs.run import Run

GPU_SHARE_WHILE_TRAINING = 0.15
ALL_THREADS = torch.get_num_threads()
_loading = threading.Lock()


def policy_for(choice: ModelChoice, training: bool) -> Policy:
    # Spinning threads that compete with a run for cores would slow both many times over.
    torch.set_num_threads(1 if training else ALL_THREADS)
    with _loading:
        if choice.run_folder:
            check_base(Run(choice.run_folder))
        device = choose_device(choice.device).type
        source = (choice.model, choice.revision, _stamps(choice.model))
        adapted = _base(*source, device, choice.precision, choice.quantization, training and device == "cuda")
        return adapted(choice).with_template(choice.template_arguments)


def _stamps(model: str) -> tuple[tuple[int, ...], ...]:
    """So that a folder whose files were replaced is loaded again."""
    return tuple(map(stamp, model_files(Path(model)))) if Path(model).is_absolute() else ()


@lru_cache(maxsize=2)
def _base(
    model: str,
    revision: str | None,
    _files: object,
    device: str,
    precision: str,
    quantization: str,
    spare_the_gpu: bool,
) -> Callable[[ModelChoice], Policy]:
    """Returns the base's own cache of adapters, so that they leave memory together."""
    load_encoder.cache_clear()
    base = load_base(model, "cpu" if spare_the_gpu else device, precision, quantization, revision)
    if spare_the_gpu:
        room = GPU_SHARE_WHILE_TRAINING * total_memory(torch.device(device))
        if base.model.get_memory_footprint() <= room:
            base = load_base(model, device, precision, quantization, revision)
    kept = lru_cache(maxsize=8)(lambda adapter: with_adapter(base, adapter))

    def adapted(choice: ModelChoice) -> Policy:
        if choice.adapter and choice.from_elsewhere:  # which may change under its name, so it is never kept
            return with_adapter(base, choice.adapter, check_base=choice.check_base)
        return kept(choice.adapter) if choice.adapter else base

    return adapted
