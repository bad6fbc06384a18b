"""The card's code. An export is checked by running this same code, so what the card shows is known to work."""

from keyword import iskeyword
from pprint import pformat
from typing import Any, NamedTuple

import torch

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.messages import Message, Prompt, ToolChat, images_of, messages_of
from grpo_lab.models.encoding import Encoder
from grpo_lab.models.quantization import FOUR_BITS, four_bit_arguments

WIDTH = 100
EXACT_FOUR_BITS = """for module in model.modules():  # on some CPUs, bitsandbytes would round them again
    module.support_avx512bf16_for_cpu = False"""
OWN_PRECISION = """    module.compute_dtype = model.config.dtype  # as in training, whatever types the checkpoint names
for weight in model.parameters():
    if not hasattr(weight, "quant_state"):
        weight.data = weight.data.to(model.config.dtype)"""


def reader_name(encoder: Encoder) -> str:
    return "processor" if encoder.images else "tokenizer"


class Base(NamedTuple):
    """A model, and how a run loaded it."""

    name: str
    revision: str | None = None
    quantization: str = "none"
    stored_quantization: str | None = None


def loading_code(encoder: Encoder, source: str, base: Base | None, dtype: str = "auto") -> str:
    """Defines `model` and the reader. There is a `base` if `source` holds an adapter."""
    reader = reader_name(encoder)
    reading = f"{reader} = transformers.Auto{reader.title()}.from_pretrained({source!r})"
    if base is None:
        return f"import transformers\n\n{model_code(encoder, Base(source), dtype)}\n{reading}"
    adapting = f"model = peft.PeftModel.from_pretrained(model, {source!r})"
    model = model_code(encoder, base, dtype)
    return f"import peft\nimport transformers\n\n{model}\n{adapting}\n{reading}"


def model_code(encoder: Encoder, base: Base, dtype: str) -> str:
    loading = f"model = transformers.AutoModelFor{'ImageTextToText' if encoder.images else 'CausalLM'}.from_pretrained"
    arguments = {"revision": base.revision, "dtype": dtype} if base.revision else {"dtype": dtype}
    if base.stored_quantization == FOUR_BITS:
        return f"{_call(loading, arguments, repr(base.name))}\n{EXACT_FOUR_BITS}\n{OWN_PRECISION}"
    if base.stored_quantization or base.quantization != "4bit":
        return _call(loading, arguments, repr(base.name))
    settings = _call("four_bits = transformers.BitsAndBytesConfig", _four_bit_settings())
    model = _call(loading, arguments, repr(base.name), "quantization_config=four_bits")
    return f"# The adapter was trained on these 4-bit weights.\n{settings}\n{model}\n{EXACT_FOUR_BITS}"


def prompt_code(encoder: Encoder, prompt: Prompt) -> str:
    """Defines `inputs`, with the tokens that training gives this prompt."""
    ids, reader, images = encoder.encode_prompt(prompt), reader_name(encoder), images_of(prompt)
    arguments = {**encoder.template_arguments, **({"tools": prompt.tools} if isinstance(prompt, ToolChat) else {})}
    image_options = arguments.pop("image_options", {})
    arguments |= {"tokenize": False, "add_generation_prompt": True}
    messages = [_with_parts(each) if encoder.images else each for each in messages_of(prompt)]
    has_template = not isinstance(prompt, str) and encoder.tokenizer.chat_template is not None
    text = encoder.tokenizer.apply_chat_template(messages, **arguments) if has_template else None
    own_ids = encoder.tokenizer(text, add_special_tokens=False)["input_ids"] if text else []
    options: dict[str, Any] = {"add_special_tokens": bool(text) and own_ids[0] != ids[0], "return_tensors": "pt"}
    if text and (images or own_ids in (ids, ids[1:])):
        lines = [_assign("messages", messages), _call(f"text = {reader}.apply_chat_template", arguments, "messages")]
    else:  # raw text, or a conversation that the model's own template would render otherwise
        lines, options["add_special_tokens"] = [_assign("text", encoder.decode_prompt(ids))], False
    if not images:
        return "\n".join([*lines, _call(f"inputs = {reader}", options, "text=[text]")])
    blanks = ", ".join(f"Image.new('RGB', {image.size}, 'white')" for image in images)
    options |= {"images_kwargs": image_options} if image_options else {}
    lines = ["from PIL import Image", "", f"images = [{blanks}]  # put your own here", *lines]
    return "\n".join([*lines, _call(f"inputs = {reader}", options, "text=[text]", "images=[images]")])


def sampling_code(encoder: Encoder, config: RunConfig) -> str:
    """Every setting is given, as the run's govern sampling and the checkpoint's do not."""
    sampling = config.sampling
    settings = {
        "max_new_tokens": sampling.max_completion_length,
        "do_sample": True,
        **sampling.model_dump(include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}),
        "eos_token_id": sorted(encoder.stop_ids),
        "pad_token_id": encoder.tokenizer.pad_token_id,
    }
    inputs = ["**inputs.to(model.device)"]
    if sampling.stop_strings:
        settings["stop_strings"] = sampling.stop_strings
        inputs.append("tokenizer=processor.tokenizer" if encoder.images else "tokenizer=tokenizer")
    generation = _call("output = model.generate", settings, *inputs)
    reply = "output[0, inputs['input_ids'].shape[1] :]"
    return f"{generation}\nprint({reader_name(encoder)}.decode({reply}, skip_special_tokens=True))"


def _four_bit_settings() -> dict[str, Any]:
    settings = four_bit_arguments(torch.float32, torch.device("cpu"))["quantization_config"].to_diff_dict()
    return {name: value for name, value in settings.items() if not name.startswith("_")}


def _with_parts(message: Message) -> Message:
    content = message["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": [{"type": "image"} if part.get("image") else part for part in parts]}


def _assign(name: str, value: Any) -> str:
    return f"{name} = " + pformat(value, width=WIDTH, sort_dicts=False).replace("\n", "\n" + " " * (len(name) + 3))


def _call(function: str, named: dict[str, Any], *first: str) -> str:
    arguments = [*first, *(_argument(name, value) for name, value in named.items())]
    line = f"{function}({', '.join(arguments)})"
    return line if len(line) <= WIDTH else "\n    ".join([f"{function}(", *(f"{each}," for each in arguments)]) + "\n)"


def _argument(name: str, value: Any) -> str:
    """A template's arguments are named by the person, and must stay data."""
    return f"{name}={value!r}" if name.isidentifier() and not iskeyword(name) else f"**{ {name: value}!r}"
