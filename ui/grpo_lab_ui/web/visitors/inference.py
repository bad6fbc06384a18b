"""The inference process as visitors have it: published runs alone, within limits, and with errors that name no path."""

from collections.abc import Iterator
from typing import Any

from gradio.context import LocalContext

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError, LabError, WorkError
from grpo_lab.core.messages import Reply, prompt_text
from grpo_lab.envs.hosted.proxy import HostedEnvironment
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import ChatRequest, PlayersRequest, PlayRequest, Request, SamplePromptRequest
from grpo_lab.rewards.registry import split_key
from grpo_lab.runs.choices import ModelChoice, checkpoint_names, choose
from grpo_lab.runs.store import PublishedRuns
from grpo_lab_ui.web.visitors.identity import visitor_key
from grpo_lab_ui.web.visitors.requests import RateLimit

MAX_PROMPT_CHARACTERS = 8000
MAX_MOVE_CHARACTERS = 2000
MAX_REPLY_TOKENS = 512
TURNS_A_MINUTE = 60  # a message to both models is two
TURNS_A_MINUTE_IN_ALL = 240


class VisitorInference(Inference):
    def __init__(self, shared: Inference, published: PublishedRuns) -> None:
        super().__init__(published)
        self.shared = shared
        self.turns = RateLimit(TURNS_A_MINUTE, TURNS_A_MINUTE_IN_ALL)

    def stream(self, request: Request, visitor: bool = True) -> Iterator[Any]:
        match request:
            case ChatRequest(choice, prompt, decoding):
                self._check_model(choice)
                if len(prompt_text(prompt)) > MAX_PROMPT_CHARACTERS:
                    raise InputError(
                        f"A visitor's conversation can have {MAX_PROMPT_CHARACTERS:,} characters. Shorten or clear it."
                    )
                if decoding.max_new_tokens > MAX_REPLY_TOKENS:
                    raise InputError(f"A visitor's reply can have {MAX_REPLY_TOKENS} tokens.")
                self._take_turn()
            case PlayRequest(config, player=player):
                self._check_task(config)
                if isinstance(player, ModelChoice):
                    self._check_model(player)
                if isinstance(player, Reply) and not takes_typed_moves(config):
                    raise InputError("This task runs its owner's code on each reply, so visitors cannot type one.")
                if isinstance(player, Reply) and len(player.text) > MAX_MOVE_CHARACTERS:
                    raise InputError(f"A visitor's move can have {MAX_MOVE_CHARACTERS:,} characters.")
                if player is not None:
                    self._take_turn()
            case PlayersRequest(config) | SamplePromptRequest(config):
                self._check_task(config)
            case _:
                raise InputError("Only the owner can do that.")
        return _discreetly(self.shared.stream(request, visitor=True), explain=isinstance(request, ChatRequest))

    def _check_model(self, choice: ModelChoice) -> None:
        offered = (choose(run, name) for run in self.store.runs() for name in checkpoint_names(run))
        if not any((each.model, each.adapter) == (choice.model, choice.adapter) for each in offered):
            raise InputError("That model is not published. Reload the page.")

    def _check_task(self, config: RunConfig) -> None:
        own = [run.config for run in self.store.runs()]
        if not any(config in (each, each.model_copy(update={"env": _as_a_duel(each)})) for each in own):
            raise InputError("That run is not published. Reload the page.")

    def _take_turn(self) -> None:
        if not self.turns.take(visitor_key(LocalContext.request.get().request)):
            raise InputError("Visitors have had their share of the model for this minute. Try again shortly.")


def takes_typed_moves(config: RunConfig) -> bool:
    """A person's own environment or reward may well execute a reply, as one for a coding task does."""
    is_hosted = issubclass(ENVIRONMENTS[config.env.name], HostedEnvironment)
    return not is_hosted and not any(split_key(key)[0] for key in config.rewards)


def _as_a_duel(config: RunConfig) -> Any:
    return config.env.model_copy(update=ENVIRONMENTS[config.env.name].versus)


def _discreetly(answers: Iterator[Any], explain: bool) -> Iterator[Any]:
    """A task's errors quote the owner's files and code. Chat's are about the message, unless they name a path."""
    try:
        yield from answers
    except LabError as error:
        if explain and isinstance(error, InputError) and not set("/\\") & set(str(error)):
            raise
        raise WorkError("That did not work. Try again in a moment; the owner can see the cause by trying it.") from None
