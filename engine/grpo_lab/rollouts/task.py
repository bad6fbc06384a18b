"""A config's environment and reward layers together: all that training, evaluation, Play and the bench act on."""

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Stage
from grpo_lab.core.importing import importing
from grpo_lab.core.messages import Prompt, Reply, ToolChat, images_of, messages_of
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.registered import LoadContext
from grpo_lab.envs.registry import make_environment
from grpo_lab.rewards.replies import ParsedReply, parse_reply, parse_with_template, with_think_tags
from grpo_lab.rewards.tool_calls import Tools

if TYPE_CHECKING:
    from grpo_lab.models.encoding import Encoder


class Span(NamedTuple):
    """How much of an episode a rollout is."""

    horizon: int | None = 1  # None is all of it
    discount: float = 1.0

    def start_of(self, problem: Problem) -> Problem:
        """With a horizon, rollouts begin at replayed states, or they would never meet the later ones."""
        return problem if self.horizon else Problem(problem.seed)


class Task:
    def __init__(self, config: RunConfig) -> None:
        """Reads no data: call `prepare` before asking the environment for problems."""
        self.env = make_environment(config.env)
        self.config = config.with_layers(self.env.layers)
        self.weights = self.config.weights
        self.scorer = self.config.make_scorer(self.env.layers)
        self.notes: list[str] = []
        self._roles_seen: set[tuple[tuple[str, bool], ...]] = set()

    def prepare(self, quick: bool = False) -> Self:
        """Load the data or check the environment. `quick` reads only enough for a preview."""
        self.notes = self.env.load(LoadContext(quick, self._fits, self.scorer.write_answer))
        return self

    def trains_on_episodes(self, stage: Stage | None = None) -> bool:
        mode = (stage and stage.mode) or self.config.train.mode
        return self.env.whole_episodes if mode == "auto" else mode == "episodes"

    def span(self, stage: Stage | None = None) -> Span:
        if not self.trains_on_episodes(stage):
            return Span()
        train = self.config.train
        return Span((stage and stage.horizon) or train.horizon, (stage and stage.discount) or train.discount)

    def close(self) -> None:
        self.scorer.close()
        self.env.close()

    @cached_property
    def encoder(self) -> "Encoder":
        with importing("torch"):
            from grpo_lab.models.encoding import load_encoder  # takes seconds, and many tasks never need it

        encoder = load_encoder(self.config.model, self.config.model_revision)
        return encoder.with_template(self.config.env.template_arguments)

    def complete_scripted_reply(self, reply: Reply, prompt: Prompt) -> tuple[Reply, list[int]]:
        """A reply that no model wrote, with any tag that the template opens, and its tokens if a layer reads them."""
        ids = self.encoder.encode_reply(reply.text) if self.scorer.needs_tokens else []
        limit = self.env.count_tokens_from
        if limit and reply.token_count is None and len(reply.text.encode(errors="replace")) >= limit:
            reply = Reply(reply.text, len(self.encoder.encode_reply(reply.text)), reply.finished)
        first_tag = re.search(r"<(/?)\w+>", with_think_tags(reply.text))
        if first_tag and first_tag[1] and self.scorer.sandboxes:
            opening = self.encoder.opening(prompt, self.encoder.encode_prompt(prompt))
            reply = Reply(opening + reply.text, reply.token_count, reply.finished)
        return reply, ids

    def tools_of(self, prompt: Prompt) -> Tools:
        return prompt.tools if isinstance(prompt, ToolChat) else self.config.env.tools or ()

    def parse(self, reply: Reply, prompt: Prompt) -> ParsedReply:
        """The tokenizer is asked only about markup that is of no known format."""
        tools = self.tools_of(prompt)
        parsed = parse_reply(reply.text, tools)
        if parsed.thinking or parsed.calls:
            return parsed
        unknown_markup = r"[<\[]" if reply.ids else r"<\||\|>"  # if a model wrote it, the tokenizer is at hand
        if re.search(unknown_markup, parsed.text) and self._response_template:
            return parse_with_template(reply.text, self._response_template, tools) or parsed
        return parsed

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        try:
            return getattr(self.encoder.tokenizer, "response_template", None)
        except (OSError, ValueError):  # replies can be scored without the model
            return None

    def _fits(self, prompt: Prompt, limit: int) -> bool:
        context = self.encoder.context_length
        if context:
            limit = min(limit, context - self.config.sampling.max_completion_length)
        # A token is at least a byte, so most prompts are known to fit without being encoded.
        size = len(json.dumps(prompt, ensure_ascii=False, default=str).encode(errors="replace"))
        # The first prompt with each sequence of roles is always encoded, which checks that the template drops none.
        roles = tuple((message["role"], "tool_calls" in message) for message in messages_of(prompt))
        is_usual = roles in self._roles_seen and not (isinstance(prompt, ToolChat) or images_of(prompt))
        self._roles_seen.add(roles)
        if is_usual and self._template_tokens + size <= limit:
            return True
        return len(self.encoder.encode_prompt(prompt)) <= limit

    @cached_property
    def _template_tokens(self) -> int:
        return len(self.encoder.encode_prompt([{"role": "user", "content": "a"}]))
