"""The one place where prompts become tokens and tokens become replies."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from engine.envs.contract import Prompt, Reply, prompt_text


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, model_stop_ids: Iterable[int]) -> None:
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.tokenizer = tokenizer
        self.stop_ids = frozenset({tokenizer.eos_token_id, *model_stop_ids} - {None})
        self._adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Raw, as messages or already templated, a prompt gets exactly one BOS if the model uses one."""
        ids = self._ids(prompt if isinstance(prompt, str) else self._render(prompt))
        if self._adds_bos and ids[:1] != [self.tokenizer.bos_token_id]:
            ids.insert(0, self.tokenizer.bos_token_id)
        return ids

    def encode_reply(self, text: str) -> list[int]:
        """A demonstration's tokens, with the end token that the model's own turns end in."""
        return [*self._ids(text), self._end_of_turn]

    def decode_reply(self, ids: Sequence[int]) -> Reply:
        finished = ids[-1] in self.stop_ids
        text = self.tokenizer.decode(ids[:-1] if finished else ids, skip_special_tokens=True)
        return Reply(text, len(ids), finished)

    @cached_property
    def _end_of_turn(self) -> int:
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "MARK"}]
        ending = self._ids(self._render(exchange).rpartition("MARK")[2])
        return next((token for token in ending if token in self.stop_ids), self.tokenizer.eos_token_id)

    def _render(self, messages: Prompt) -> str:
        if self.tokenizer.chat_template is None:
            return prompt_text(messages) + "\n\n"
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]
