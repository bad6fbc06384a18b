"""What the web server asks of the inference process, and what comes back."""

from typing import NamedTuple

from engine.config import RunConfig
from engine.envs.contract import Message, Outcome, Reply
from engine.models.decoding import Decoding


class ModelChoice(NamedTuple):
    model: str
    adapter: str | None
    device: str
    precision: str
    label: str  # says exactly which weights these are


class Scripted(NamedTuple):
    name: str


class ChatRequest(NamedTuple):
    """Streams the Reply so far."""

    choice: ModelChoice
    messages: list[Message]
    decoding: Decoding
    seed: int


class PlayRequest(NamedTuple):
    """Streams the Scene after `history`, then the one after each of up to `steps` turns."""

    config: RunConfig
    episode: int
    history: tuple[Reply, ...]
    player: ModelChoice | Scripted | Reply | None  # a Reply is the person's
    steps: int | None  # None plays to the end
    greedy: bool = False


class SamplePromptRequest(NamedTuple):
    """Streams one held-out prompt as text."""

    config: RunConfig
    number: int


class Scene(NamedTuple):
    turn: tuple[Reply, Outcome] | None  # the one that led here
    prompt: str | None  # None once the episode is over
    picture: str
    revealed_picture: str


Request = ChatRequest | PlayRequest | SamplePromptRequest
