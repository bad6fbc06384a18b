"""A rival behind an OpenAI-compatible URL. It is sent the held-out prompts, and never their answers."""

import base64
import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.core.images import Image
from grpo_lab.core.messages import Message, Reply, split_prefill
from grpo_lab.core.redaction import HIDDEN, holds_token, redact
from grpo_lab.core.settings import URL_PATTERN
from grpo_lab.rollouts.collector import Request, Response
from grpo_lab.rollouts.task import Task

API_PREFIX = "api:"
KEY_VARIABLE = "GRPO_LAB_RIVAL_KEY"  # its own, so that no other service's key is sent to this URL
ANSWER_SECONDS = 60.0
RETRIES = 4  # of rate limits, server errors and lost connections, with back-off
AT_ONCE = 8
BETWEEN_REPORTS = 32  # requests. An evaluation can be cancelled when it reports.
FEWEST_TOKENS = 256  # the task's limit was set for another tokenizer, and for a model that knows the form
SHORTEST_KEY = 6
OPTIONAL = ("max_tokens", "temperature", "top_p", "seed")  # some models refuse these


class ApiModel(NamedTuple):
    name: str
    url: str

    @classmethod
    def parse(cls, text: str) -> "ApiModel":
        """The error does not quote the text, which may hold a key."""
        found = re.fullmatch(r"(\S+?)@(https?://.*)", text)
        if not found or not re.fullmatch(URL_PATTERN, found[2]) or holds_token(text):
            raise InputError(
                f"Write a model behind a URL as {API_PREFIX}NAME@URL, like {API_PREFIX}qwen3@http://localhost:8000/v1. "
                f"The URL can hold no password or key: a key goes in {KEY_VARIABLE}."
            )
        return cls(found[1], found[2])


class ApiActor:
    def __init__(self, model: ApiModel, task: Task, decoding: Decoding, report: Callable[[], object]) -> None:
        self.model, self.task, self.decoding, self.report = model, task, decoding, report
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has.")
        self.refused: list[str] = []  # settings that the server does not take
        self.has_answered = False

    def __call__(self, requests: Sequence[Request]) -> list[Response]:
        from openai import OpenAI  # slow to import

        replies: list[Reply] = []
        client = OpenAI(
            base_url=self.model.url, api_key=self.key or "none", timeout=ANSWER_SECONDS, max_retries=RETRIES
        )
        with client, ThreadPoolExecutor(AT_ONCE) as pool:
            if not self.has_answered:  # alone, so that a wrong address or key costs one request
                replies.append(self._ask(client.with_options(max_retries=1), requests[0]))
                self.has_answered = True
            while len(replies) < len(requests):
                self.report()
                batch = requests[len(replies) : len(replies) + BETWEEN_REPORTS]
                replies += pool.map(lambda request: self._ask(client, request), batch)
        return [Response(reply) for reply in replies]

    def _ask(self, client: Any, request: Request) -> Reply:
        from openai import APIConnectionError, APIStatusError, APITimeoutError

        body, where = self._body(request), f"{self.model.name} at {self.model.url}"
        try:
            answer = client.chat.completions.with_raw_response.create(**body)
        except APITimeoutError:
            raise WorkError(f"{where} gave no answer in {ANSWER_SECONDS:g} seconds.") from None
        except APIConnectionError:
            raise WorkError(f"{where} cannot be reached.") from None
        except APIStatusError as error:
            if error.status_code == 400 and error.param in OPTIONAL and error.param in body and not self.has_answered:
                self.refused.append(str(error.param))
                return self._ask(client, request)
            if error.status_code in (401, 403):  # its own words may quote a part of the key
                what = f"the key in {KEY_VARIABLE}" if self.key else f"a request with no key. Put one in {KEY_VARIABLE}"
                raise InputError(f"{where} refused {what} (HTTP {error.status_code}).") from None
            said = " ".join(redact(self._without_key(error.response.text)).split())[:300]
            raise WorkError(f"{where} answered with HTTP {error.status_code}: {said}") from None
        try:
            return self._reply(json.loads(answer.content))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise WorkError(f"{where} answered with no chat completion. Most such URLs end in /v1.") from None

    def _body(self, request: Request) -> dict[str, Any]:
        decoding = self.decoding.for_task(request.episode.task)
        tokens = max(FEWEST_TOKENS, decoding.max_new_tokens)
        body: dict[str, Any] = {
            "model": self.model.name,
            "messages": _api_messages(split_prefill(request.prompt)[0]),
            "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens": tokens,
            "temperature": decoding.temperature,
        }
        if decoding.temperature:
            body |= {"top_p": decoding.top_p, "seed": request.seed % 2**31}
        tools = self.task.tools_of(request.prompt)
        if tools:
            body["tools"] = list(tools)
        return {name: value for name, value in body.items() if name not in self.refused}

    def _reply(self, completion: dict[str, Any]) -> Reply:
        choice = completion["choices"][0]
        text = choice["message"].get("content") or ""
        for call in choice["message"].get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"] or "{}"
            written = arguments if isinstance(arguments, str) else json.dumps(arguments)
            text += f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {written}}}</tool_call>'
        return Reply(self._without_key(text), finished=choice.get("finish_reason") != "length")

    def _without_key(self, text: str) -> str:
        """A short one is a local server's placeholder, and may well be a word of the reply."""
        return text.replace(self.key, HIDDEN) if len(self.key) >= SHORTEST_KEY else text


def _api_messages(messages: list[Message]) -> list[Message]:
    """The API wants images as URLs, a call's arguments as text, and an id that ties each call to its result."""
    converted, unanswered = [], []
    for place, message in enumerate(messages):
        own = {"role": message["role"], "content": message["content"]}
        if isinstance(message["content"], list):
            own["content"] = [_api_part(part) for part in message["content"]]
        for number, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function", call)
            written = {"name": function["name"], "arguments": json.dumps(function.get("arguments", {}))}
            unanswered.append(f"call{place:03}{number:02}")
            own.setdefault("tool_calls", []).append({"id": unanswered[-1], "type": "function", "function": written})
        if message["role"] == "tool" and unanswered:
            own["tool_call_id"] = unanswered.pop(0)
        converted.append(own)
    return converted


def _api_part(part: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(part.get("image"), Image):
        return part
    encoded = base64.b64encode(Image.of(part["image"].pixels()).data).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
