"""Tiny vision-language models of the real architectures, with real processors, and data for them."""

import pyarrow as pa
import torch
from pyarrow import parquet
from tokenizers.processors import ByteLevel
from transformers import (
    AutoModelForImageTextToText,
    Idefics3Config,
    Idefics3ImageProcessor,
    Idefics3Processor,
    Qwen2_5_VLConfig,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3VLConfig,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from grpo_lab.core.images import Image
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.fs_grpo.pictures import draw_shapes
from tests.support.tiny import BOS, END_OF_TURN, EOS, make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
QWEN_TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}


def save_vision_model(folder, kind):
    tokenizer = make_tokenizer(template=None)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = ByteLevel()  # the real ones add no BOS of their own
    text = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {
        "intermediate_size": 64,
        "vocab_size": 512,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    if kind == "idefics3":
        images = Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *tiles], special_tokens=True)
        processor = Idefics3Processor(
            images, tokenizer, image_seq_len=4, chat_template=TEMPLATE.replace("IMAGE", "<image>")
        )
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = Idefics3Config(
            text_config=text | {"model_type": "llama", "pad_token_id": None},
            vision_config=tower | {"image_size": 32, "patch_size": 8},
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=EOS,
        )
    else:
        tokenizer.add_tokens(list(QWEN_TOKENS.values()), special_tokens=True)
        images = Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 64 * 64})
        template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
        tower = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 64,
            "patch_size": 8,
        }
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
        if kind == "qwen3_vl":
            processor = Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), chat_template=template)
            tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
            config = Qwen3VLConfig(text_config=text | {"head_dim": 16}, vision_config=tower, **ids)
        else:
            processor = Qwen2_5_VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=template)
            config = Qwen2_5_VLConfig(
                text_config=text, vision_config=tower | {"window_size": 32, "fullatt_block_indexes": [1]}, **ids
            )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and ("vis" in name or "connector" in name):
            torch.nn.init.normal_(weight, std=0.2)  # so that the image matters to the output
    model.generation_config.update(eos_token_id=[EOS, END_OF_TURN, *range(3, 440, 8)], suppress_tokens=None)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed, size=(96, 48)):
    return Image.of(draw_shapes(seeded(seed))[0].pixels().resize(size))


def write_verl(path, count=20):
    rows = [
        {
            "data_source": "shapes",
            "prompt": [{"role": "user", "content": "Look: <image> How many?"}],
            "images": [{"bytes": picture(row, (96, 48) if row % 2 else (40, 80)).data, "path": None}],
            "reward_model": {"style": "rule", "ground_truth": str(row % 3)},
            "demonstration": f"<answer>{row % 3}</answer>",
        }
        for row in range(count)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), path)
    return path
