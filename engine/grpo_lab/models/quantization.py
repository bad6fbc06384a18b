"""4-bit base weights (QLoRA), on bitsandbytes."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

# A vision tower is frozen and runs once an image, so there is little to save there and accuracy to lose.
KEPT_WHOLE = ["lm_head", "model.visual", "model.vision_model", "model.connector"]
WEIGHTS_SHARE = 0.5  # of the device's memory, above which auto quantises
FOUR_BITS = "bitsandbytes, 4 bits"
EXPANDED_ON_LOAD = ("fp8", "mxfp4")  # their kernels have no gradient, and transformers can turn them into plain weights


def four_bit_arguments(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=KEPT_WHOLE,
    )
    place = torch.cuda.current_device() if device.type == "cuda" else device.type
    return {"quantization_config": config, "device_map": {"": place}}


def stored_quantization(config: PreTrainedConfig) -> str | None:
    """How a checkpoint's weights are stored, unless they are plain numbers."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    if settings.get("load_in_4bit"):
        return FOUR_BITS
    if settings.get("load_in_8bit"):
        return "bitsandbytes, 8 bits"
    return str(settings.get("quant_method", "by an unknown method"))


def dequantised(model: PreTrainedModel) -> PreTrainedModel:
    """With plain weights, which can be merged into and saved."""
    for weight in model.parameters():
        if state := getattr(weight, "quant_state", None):
            state.dtype = torch.float32  # or each value is rounded to the type that the checkpoint was made from
    if getattr(model, "hf_quantizer", None):
        model = model.dequantize()
    # Saving undoes each step that loading took, and would try to quantise again. None leaves the architecture's own.
    model._weight_conversions = None
    return model


def cast_plain_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """From a checkpoint in 4 bits, transformers keeps the other weights' stored type, whatever it is asked for."""
    for weight in model.parameters():
        if not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(dtype)


def is_quantised(model: PreTrainedModel) -> bool:
    return getattr(model, "is_loaded_in_4bit", False)


def keep_trainable(model: PreTrainedModel) -> None:
    """On some CPUs a layer's first use in eval mode would repack it in place, for a kernel with no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
