"""4-bit base weights (QLoRA), on bitsandbytes."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel

# A vision tower is frozen and runs once an image, so there is little to save there and accuracy to lose.
KEPT_WHOLE = ["lm_head", "model.visual", "model.vision_model", "model.connector"]
WEIGHTS_SHARE = 0.5  # of the device's memory, above which auto quantises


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


def is_quantised(model: PreTrainedModel) -> bool:
    return getattr(model, "is_loaded_in_4bit", False)


def keep_trainable(model: PreTrainedModel) -> None:
    """On some CPUs a layer's first use in eval mode would repack it in place, for a kernel with no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
