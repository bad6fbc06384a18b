"""Loading a base model from a folder or the Hub."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from engine.errors import InputError
from engine.models.attention import IMPLEMENTATION, why_not_fast
from engine.models.devices import choose_device, choose_dtype
from engine.models.encoding import load_encoder
from engine.models.policy import Policy
from engine.models.vision import Vision


def load_base(name: str, device: str = "auto", precision: str = "auto") -> Policy:
    """The frozen model, with dropout off and none of its checkpoint's sampling settings."""
    target = choose_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and ours seldom repeat
    config, encoder = AutoConfig.from_pretrained(name, trust_remote_code=False), load_encoder(name)
    text_config = config.get_text_config() if encoder.images else config
    for key, value in text_config.to_dict().items():
        if key.endswith(("dropout", "pdrop")) and isinstance(value, float):
            setattr(text_config, key, 0.0)
    plain_reason = why_not_fast(text_config)
    if plain_reason and encoder.images:
        raise InputError(f"model: images need the shared-prefix path, and {plain_reason}.")
    model = (AutoModelForImageTextToText if encoder.images else AutoModelForCausalLM).from_pretrained(
        name,
        config=config,
        dtype=choose_dtype(precision, target),
        attn_implementation=None if plain_reason else IMPLEMENTATION,
        trust_remote_code=False,
    )
    model.requires_grad_(False).to(target)
    model.generation_config = GenerationConfig(
        bos_token_id=encoder.tokenizer.bos_token_id, eos_token_id=sorted(encoder.stop_ids)
    )
    return Policy(model, encoder, plain_reason, Vision(model, encoder.images) if encoder.images else None)
