"""Loading a base model from a folder or the Hub."""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from grpo_lab.config.backends import asked_for, check_backends
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError
from grpo_lab.models.devices import choose_device, choose_dtype, total_memory
from grpo_lab.models.encoding import Encoder, load_encoder
from grpo_lab.models.fast.attention import IMPLEMENTATION, why_not_fast
from grpo_lab.models.fast.compiling import set_compiling
from grpo_lab.models.policy import Policy
from grpo_lab.models.quantization import (
    EXPANDED_ON_LOAD,
    FOUR_BITS,
    WEIGHTS_SHARE,
    cast_plain_weights,
    four_bit_arguments,
    keep_trainable,
    stored_quantization,
)
from grpo_lab.models.vision import Vision
from grpo_lab.runs.run import Run


def load_base(
    name: str, device: str = "auto", precision: str = "auto", quantization: str = "none", revision: str | None = None
) -> Policy:
    """The frozen model, with dropout off and none of its checkpoint's sampling settings."""
    target = choose_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and ours seldom repeat
    config, encoder = load_model_config(name, revision), load_encoder(name, revision)
    weight_files(name, config, revision)
    text_config = config.get_text_config() if encoder.images else config
    for key, value in text_config.to_dict().items():
        if key.endswith(("dropout", "pdrop")) and isinstance(value, float):
            setattr(text_config, key, 0.0)
    plain_reason = why_not_fast(text_config)
    if plain_reason and encoder.images:
        raise InputError(f"model: images need the shared-prefix path, and {plain_reason}.")
    dtype = choose_dtype(precision, target)
    stored = stored_quantization(config)
    if stored == FOUR_BITS:  # the run's precision governs, and not the checkpoint's
        config.quantization_config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    elif stored in EXPANDED_ON_LOAD:
        config.quantization_config["dequantize"] = True
    model_class = AutoModelForImageTextToText if encoder.images else AutoModelForCausalLM
    quantizing = four_bit_arguments(dtype, target) if quantization == "4bit" and not stored else {}
    model = model_class.from_pretrained(
        name,
        revision=revision,
        config=config,
        dtype=dtype,
        attn_implementation=None if plain_reason else IMPLEMENTATION,
        trust_remote_code=False,
        use_safetensors=True,
        **quantizing,
    )
    if stored == FOUR_BITS:
        cast_plain_weights(model, dtype)
    model.requires_grad_(False).to(target)
    keep_trainable(model)
    model.generation_config = generation_settings(encoder)
    vision = Vision(model, encoder.images) if encoder.images else None
    return Policy(model, encoder, plain_reason, vision, revision=revision)


def load_model_config(name: str, revision: str | None) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def generation_settings(encoder: Encoder) -> GenerationConfig:
    """With which `generate` ends a reply where training does."""
    return GenerationConfig(bos_token_id=encoder.tokenizer.bos_token_id, eos_token_id=sorted(encoder.stop_ids))


def load_for_run(run: Run) -> Policy:
    """The base as the run trains on it. A run that auto gave 4 bits has that written into its config."""
    config = run.config
    set_compiling(config.torch_compile)
    base = load_base(config.model, config.device, config.precision, config.quantization, config.model_revision)
    return base.with_template(config.env.template_arguments)


def check_stored_quantization(config: RunConfig) -> None:
    """Refuse now a checkpoint that could not be trained, or whose adapter could never be merged."""
    stored = stored_quantization(load_model_config(config.model, config.model_revision))
    if stored is None or stored in EXPANDED_ON_LOAD:
        return
    if stored != FOUR_BITS:
        raise InputError(
            f"model: {config.model} is stored quantised ({stored}), and an adapter cannot be merged into that. Use the "
            'model that it was made from, with quantization = "4bit" if memory is short.'
        )
    if config.lora.all_weights:
        raise InputError(f"lora.all_weights: {config.model} is stored in 4 bits, which cannot be trained. Use LoRA.")
    check_backends(config.model_copy(update={"quantization": "4bit"}))


def needs_four_bits(config: RunConfig) -> bool:
    """What auto goes by: 4-bit is slower and less exact, so it is for weights that would crowd out training."""
    device = choose_device(config.device)
    if config.lora.all_weights or device.type == "mps" or "vllm" in asked_for(config):
        return False
    model_config = load_model_config(config.model, config.model_revision)
    stored = sum(file.stat().st_size for file in weight_files(config.model, model_config, config.model_revision))
    loaded = stored * choose_dtype(config.precision, device).itemsize / (model_config.dtype or torch.float32).itemsize
    is_quantised_already = hasattr(model_config, "quantization_config")
    return not is_quantised_already and loaded > WEIGHTS_SHARE * total_memory(device)


def weight_files(name: str, config: PreTrainedConfig, revision: str | None = None) -> list[Path]:
    """Refuses pickles. Even with use_safetensors, transformers has the Hub convert them, or follows an index."""

    def find(file: str) -> str | None:
        if Path(name).is_dir():
            return str(Path(name, file)) if Path(name, file).is_file() else None
        try:
            return hf_hub_download(name, file, revision=revision)
        except EntryNotFoundError:
            return None

    own = getattr(config, "transformers_weights", None)
    first = find(own) if own else find(SAFE_WEIGHTS_NAME) or find(SAFE_WEIGHTS_INDEX_NAME)
    files = [first]
    if first and first.endswith(".index.json"):
        shards = set(json.loads(Path(first).read_bytes())["weight_map"].values())
        files = [find(shard) if shard.endswith(".safetensors") else None for shard in sorted(shards)]
    if not all(file and file.endswith(".safetensors") for file in files):
        raise InputError(
            f"model: {name} does not have all its weights as safetensors files. Other formats, like pytorch_model.bin, "
            "are pickles, which can run code, so they are never loaded. If you trust it, load it with transformers "
            "and call save_pretrained."
        )
    return [Path(str(file)) for file in files]
