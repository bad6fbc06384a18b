"""Finding an episode's own replies in its prompt."""

from collections.abc import Sequence
from itertools import pairwise

from engine.envs.contract import Message, Prompt, Reply, ToolChat, messages_of

Turns = list[tuple[Reply, str | list[Message]]]


def split_at_replies(prompt: Prompt, replies: Sequence[Reply]) -> tuple[Prompt, Turns]:
    """What comes before the first of them, then each with what follows it. No turns if it does not quote them."""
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
    return prompt._replace(messages=opening) if isinstance(prompt, ToolChat) else opening, turns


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
