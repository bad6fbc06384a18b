"""Telling a model's thinking from its answer. Each family's own marks are first rewritten as <think> tags."""

import json
import re

# The opening and closing marks of Gemma 4, Mistral, Cohere, Seed, Kimi and Apertus.
MARKS = [
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
]
# What frames an answer or ends a turn. The model's stop token is gone by now, but a reply in a file may have it.
FRAMES = re.compile(r"<\|(?:START|END)_RESPONSE\|>|<\|(?:begin|end)_of_box\|>|<\|python_tag\|>")
END_OF_TURN = re.compile(
    r"(?:<\|(?:im_end|eot_id|eom_id|eot|end|endoftext|observation|END_OF_TURN_TOKEN)\|>"
    r"|<turn\|>|<\|tool_response>|<end_of_turn>|<\uff5cend▁of▁sentence\uff5c>)\s*\Z"
)
END_OF_MESSAGE = re.compile(r"<\|(?:end|eom|eot|call|return|start)\|>")


def with_think_tags(text: str) -> str:
    if "<|message|>" in text or "<|channel|>" in text:
        return "".join(map(_channel_message, END_OF_MESSAGE.split(text)))
    for opening, closing in MARKS:
        text = text.replace(opening, "<think>").replace(closing, "</think>")
    return FRAMES.sub("", END_OF_TURN.sub("", text))


def split_thinking(tagged: str) -> tuple[str, str]:
    """The thinking, and what follows it. The prompt may have opened it, and if it never ends nothing follows."""
    before, _, after = tagged.rpartition("</think>")
    answer, _, unfinished = after.partition("<think>")
    thinking = re.sub("</?think>", "\n", f"{before}\n{unfinished}")
    return thinking.strip(), answer.strip()


def opened_thinking(prompt: str) -> str:
    """The mark with which the end of a rendered prompt opens the model's thinking, if it does."""
    for opening in ["<think>", *(opening for opening, _ in MARKS)]:
        if prompt.rstrip().endswith(opening):
            return prompt[prompt.rindex(opening) :]
    return ""


def _channel_message(message: str) -> str:
    """gpt-oss and Muse reply in several messages, each with a header that says whom it is for."""
    header, _, body = message.partition("<|message|>")
    if not body:
        return ""
    recipient = re.search(r"\bto=([^\s<]+)", header)
    if recipient and recipient[1] not in ("self", "user"):
        if body.lstrip().startswith("<"):  # Muse's calls have markup of their own
            return body
        name = json.dumps(recipient[1].removeprefix("functions."))
        return f'<tool_call>{{"name": {name}, "arguments": {body}}}</tool_call>'
    if re.search("analysis|commentary|to=self", header):
        return f"<think>{body}</think>"
    return body
