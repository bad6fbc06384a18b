"""The one place where prompts become tokens and tokens become replies."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, Prompt, Reply, ToolChat, images_of, left_open, messages_of, split_prefill
from grpo_lab.models.chat_templates import ChatTemplate
from grpo_lab.models.vision import ImageEncoder
from grpo_lab.rewards.replies import opened_thinking

Turns = list[tuple[Reply, str | list[Message]]]
MARK = "ENDOFREPLY"
OPENING_TOKENS = 24
MAX_CACHED_PARTS = 2048
VISION_TYPES = ("idefics3", "smolvlm", "qwen3_vl", "qwen2_5_vl")


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    context_length: int | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    images: ImageEncoder | None = None  # for a model that can see

    def with_template(self, arguments: Mapping[str, Any]) -> "Encoder":
        return replace(self, template_arguments=arguments)

    def encode_prompt(self, prompt: Prompt, earlier: Sequence[Reply] = ()) -> list[int]:
        """Raw, as messages or already templated, a prompt gets exactly one BOS if the model uses one.

        Where it quotes the episode's `earlier` replies, they keep the ids that were sampled, which encoding their
        text again may not give. So each turn's ids only add to the last turn's.
        """
        opening, turns = split_at_replies(prompt, earlier)
        ids = self._cached(self._encode_whole, opening) if turns else self._encode_whole(opening)
        for reply, following in turns:
            reply_ids = list(reply.ids) or self.encode_reply(reply.text, self.opening("", ids))
            after = self._cached(self._encode_after_reply, following)
            if reply_ids[-1] in self.stop_ids and isinstance(following, str):
                reply_ids.pop()  # raw text has no end token between turns
            elif reply_ids[-1] in self.stop_ids and after[:1] and after[0] in self.stop_ids:
                after = after[1:]
            ids += reply_ids + after
        return ids

    def _cached(self, encode: Callable[[Any], list[int]], part: Prompt) -> list[int]:
        """Every later turn asks for the earlier parts again."""
        key = (encode.__name__, repr(part))
        ids = self._parts.get(key)
        if ids is None:
            if len(self._parts) >= MAX_CACHED_PARTS:
                self._parts.clear()
            ids = self._parts[key] = encode(part)
        return list(ids)

    @cached_property
    def _parts(self) -> dict[tuple[str, str], list[int]]:
        return {}

    def _encode_after_reply(self, following: str | list[Message]) -> list[int]:
        """With the template's end of the reply's turn first."""
        if isinstance(following, str):
            return self._ids(following)
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}, *following]
        return self._with_images(self._ids(self._render(exchange).partition(MARK)[2]), following)

    def _encode_whole(self, prompt: Prompt) -> list[int]:
        ids = self._ids(prompt if isinstance(prompt, str) else self._render(prompt))
        if self._adds_bos and ids[:1] != [self.tokenizer.bos_token_id]:
            ids.insert(0, self.tokenizer.bos_token_id)
        return self._with_images(ids, prompt)

    def _with_images(self, ids: list[int], prompt: Prompt) -> list[int]:
        images = images_of(prompt)
        if not images:
            return ids
        if self.images is None:
            raise InputError(
                f"A prompt has an image, which needs a model of one of these types: {', '.join(VISION_TYPES)}."
            )
        return self.images.expand(ids, images, self.template_arguments.get("image_options", {}))

    def decode_prompt(self, ids: Sequence[int]) -> str:
        text = ""
        for is_image, run in groupby(ids, lambda token: token < 0):
            tokens = list(run)
            text += f"[{len(tokens)} image tokens]" if is_image else self.tokenizer.decode(tokens)
        return text

    def save(self, folder: Path) -> None:
        (self.images.processor if self.images else self.tokenizer).save_pretrained(folder)

    def opening(self, prompt: Prompt, prompt_ids: Sequence[int]) -> str:
        """What the template or a prefill opened on the model's behalf, such as <think>. It belongs to the reply."""
        prefill = split_prefill(prompt)[1]
        if prefill:
            before = self.opening("", self._ids(self._render(split_prefill(prompt)[0])))
            return left_open(prefill if prefill.lstrip().startswith(before.strip()) else before + prefill)
        ending = self.decode_prompt(prompt_ids[-OPENING_TOKENS:])
        tag = re.search(r"<\w*(think|reason|thought)\w*>\s*\Z", ending)
        return tag[0] if tag else opened_thinking(ending)

    def encode_reply(self, text: str, opening: str = "") -> list[int]:
        """Text as the model would write it: less the `opening` that the prompt has, and with its turn's end token."""
        if opening and text.startswith(opening):
            text = text.removeprefix(opening)
        elif opening:
            text = text.removeprefix(opening.strip()).lstrip()
        return [*self._ids(text), self._end_of_turn]

    def decode_reply(self, ids: Sequence[int], opening: str = "") -> Reply:
        finished = ids[-1] in self.stop_ids
        # Special tokens stay: for some models </think> and <tool_call> are among them.
        return Reply(opening + self.tokenizer.decode(ids[:-1] if finished else ids), len(ids), finished, tuple(ids))

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id

    @cached_property
    def _end_of_turn(self) -> int:
        for token in self._encode_after_reply([]):
            if token in self.stop_ids:
                return token
        return self.tokenizer.eos_token_id

    def _render(self, prompt: Prompt) -> str:
        arguments = dict(self.template_arguments)
        if isinstance(prompt, ToolChat):
            arguments["tools"] = prompt.tools
        arguments.pop("image_options", None)
        return self._template.render(prompt, arguments)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, takes_parts=self.images is not None)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


@lru_cache(maxsize=4)
def load_encoder(name: str, revision: str | None = None) -> Encoder:
    """A model's tokenizer and end tokens, without its weights."""
    whole = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    config, images = whole.get_text_config(), None
    if whole.model_type in VISION_TYPES:
        images = ImageEncoder(AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False))
        tokenizer = images.processor.tokenizer
        tokenizer.chat_template = images.processor.chat_template or tokenizer.chat_template
    else:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    declared = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    with suppress(OSError):  # not every model has generation settings
        declared.append(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
    stop_ids: set[Any] = set()
    for ids in declared:
        stop_ids.update(ids if isinstance(ids, list) else [ids])
    stop_ids.discard(None)
    return Encoder(tokenizer, frozenset(stop_ids), getattr(config, "max_position_embeddings", None), images=images)


def split_at_replies(prompt: Prompt, replies: Sequence[Reply]) -> tuple[Prompt, Turns]:
    """Finds an episode's own replies in its prompt.

    Returns what comes before the first, then each with what follows it. No turns if the prompt does not quote them.
    """
    if not replies:
        return prompt, []
    if isinstance(prompt, str):
        return _split_text(prompt, replies)
    messages = messages_of(prompt)
    places = [place for place, message in enumerate(messages) if place and message["role"] == "assistant"]
    quoted = []
    for place, reply in zip(reversed(places), reversed(replies), strict=False):
        if set(messages[place]) != {"role", "content"} or str(messages[place]["content"]).strip() != reply.text.strip():
            break
        quoted.append((place, reply))
    if not quoted:
        return prompt, []
    places, replies = map(list, zip(*reversed(quoted), strict=True))
    opening = messages[: places[0]]
    following = [messages[start + 1 : end] for start, end in pairwise([*places, len(messages)])]
    turns: Turns = list(zip(replies, following, strict=True))
    if isinstance(prompt, ToolChat):
        return prompt._replace(messages=opening), turns
    return opening, turns


def _split_text(prompt: str, replies: Sequence[Reply]) -> tuple[Prompt, Turns]:
    """Raw text has no roles, so a reply counts only where the very prompt that it answered ends."""
    turns: Turns = []
    for reply in reversed(replies):
        start = reply.prompt_characters
        if not start or not prompt.startswith(reply.text, start):
            break
        turns.insert(0, (reply, prompt[start + len(reply.text) :]))
        prompt = prompt[:start]
    return prompt, turns
