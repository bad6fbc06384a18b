"""What the web server asks of the inference process, and what comes back."""

from collections.abc import Sequence
from typing import NamedTuple

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Decoding
from grpo_lab.core.messages import Prompt, Reply
from grpo_lab.envs.contract import Outcome
from grpo_lab.envs.play import Move
from grpo_lab.evaluation.comparison import Comparison
from grpo_lab.inference.prediction.job import Job
from grpo_lab.runs.choices import ModelChoice


class Scripted(NamedTuple):
    name: str


class ChatRequest(NamedTuple):
    """Streams the Reply so far."""

    choice: ModelChoice
    prompt: Prompt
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
    """Streams one held-out Prompt."""

    config: RunConfig
    number: int


class PlayersRequest(NamedTuple):
    """Streams the scripted policies' names, with the hint for a person who plays."""

    config: RunConfig


class PreviewRequest(NamedTuple):
    """Streams ever fuller Previews."""

    config: RunConfig


class BenchRequest(NamedTuple):
    """Streams one scored group, with the layers' weights and the row's answer."""

    config: RunConfig
    number: int  # of a training problem
    completions: list[str]  # none has the model sample them
    seed: int = 0


class EvaluateRequest(NamedTuple):
    """Streams the passes done and the passes in all. The result is then in the run's folder."""

    comparison: Comparison


class PredictRequest(NamedTuple):
    """Streams the number of rows that are done. Their completions are then in the job's log."""

    job: Job


class Scene(NamedTuple):
    turn: tuple[Reply, Outcome] | None  # the one that led here
    prompt: str | None  # None once the episode is over
    picture: str
    revealed_picture: str
    moves: Sequence[Move] = ()
    images: Sequence[str] = ()  # the prompt's, as data URLs


Request = (
    ChatRequest
    | PlayRequest
    | SamplePromptRequest
    | PlayersRequest
    | PreviewRequest
    | BenchRequest
    | EvaluateRequest
    | PredictRequest
)
