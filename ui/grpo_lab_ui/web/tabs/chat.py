"""Chat: one message, two models, the same settings and random seed."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import gradio as gr

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Decoding, Sampling
from grpo_lab.core.errors import InputError, LabError
from grpo_lab.core.images import Image
from grpo_lab.core.messages import images_of, messages_of, prompt_text
from grpo_lab.core.seeds import derive_seed
from grpo_lab.envs.dataset.pictures import MARKER
from grpo_lab.inference.messages import ChatRequest, SamplePromptRequest
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.conversation import EMPTY, Conversation, Exchange
from grpo_lab_ui.web.markup import note, thumbnails
from grpo_lab_ui.web.picker import RUNS_DEFAULT, Picker
from grpo_lab_ui.web.run_scope import RunScope, Values, problem_note
from grpo_lab_ui.web.selection import named_run
from grpo_lab_ui.web.visitors.inference import MAX_REPLY_TOKENS

MAX_MESSAGE_CHARACTERS = 200_000
MAX_OWNERS_REPLY_TOKENS = 2048
REPLY_TOKENS = 128
MAX_TEMPERATURE, MIN_TOP_P = 2, 0.05
WITHOUT_A_SLIDER = ("top_k", "min_p", "repetition_penalty", "stop_strings")


def build(context: Context, tab: gr.Tab) -> None:
    _Chat(context, tab).listen()


class _Chat:
    def __init__(self, context: Context, tab: gr.Tab) -> None:
        self.context = context
        self.pickers, self.panes = [], []
        with gr.Row():
            for side, preferred in (("Left", ("base",)), ("Right", (RUNS_DEFAULT, "start"))):
                with gr.Column():
                    self.pickers.append(Picker(context, f"{side} model", preferred))
                    self.panes.append(gr.HTML(EMPTY, elem_id=f"chat-{side.lower()}"))
        self.problem = gr.HTML(elem_id="chat-problem")
        with gr.Row(equal_height=True):
            hint = "Shift+Enter starts a new line."
            self.message = gr.Textbox(
                "", label="Message", placeholder=hint, lines=1, max_lines=8, scale=5, min_width=280
            )
            self.picture = _environments_picture() if context.for_visitors else _picture_upload()
        with gr.Row():
            self.send = gr.Button("Send to both", variant="primary", scale=2)
            self.example = gr.Button("Try an environment prompt", min_width=260)
            self.clear = gr.Button("Clear")
        # These two change what the models are given, so they are never folded away.
        with gr.Row():
            hint = "The chat template's own"
            self.system = gr.Textbox("", label="System prompt", placeholder=hint, max_lines=4, scale=3, min_width=280)
            info = "The model continues the newest message, with no template."
            self.raw = gr.Checkbox(label="Raw text", info=info, elem_classes="tick")
        with gr.Accordion("Sampling, which begins as the run's", open=False):
            self._lay_out_sampling()
        self.talks = gr.State([Conversation(), Conversation()])
        self.has_runs_settings = gr.State(False)
        self.before_example = gr.State()  # the system prompt and the tick that an environment's prompt replaced
        self.scope = RunScope(context, tab, self.problem)

    def _lay_out_sampling(self) -> None:
        self.longest = MAX_REPLY_TOKENS if self.context.for_visitors else MAX_OWNERS_REPLY_TOKENS
        with gr.Row():
            info = "0 takes the likeliest token."
            self.temperature = gr.Slider(0, MAX_TEMPERATURE, 0.7, step=0.05, label="Temperature", info=info)
            info = "The share of probability sampled from."
            self.top_p = gr.Slider(MIN_TOP_P, 1, 1, step=0.05, label="Top-p", info=info)
            info = "A longer reply is cut off."
            self.length = gr.Slider(1, self.longest, REPLY_TOKENS, step=1, label="Reply tokens", info=info)
            self.seed = gr.Number(0, precision=0, label="Random seed", info="The same seed repeats the same replies.")
        self.as_the_run = gr.Checkbox(True, label="Use the run's other sampling settings", visible=False)

    def listen(self) -> None:
        scope, left, right = self.scope, *self.pickers
        scope.tie([*self.panes, self.talks, self.problem], to=[*left.fields, *right.fields])
        scope.draw(self._draw, [*left.inputs, *right.inputs, self.talks, self.has_runs_settings])
        framing = [self.system, self.raw, self.before_example]
        sampling = [self.temperature, self.top_p, self.length, self.seed, self.as_the_run]
        inputs = [self.message, self.picture, self.talks, *framing, *sampling]
        sending = scope.on([self.send.click, self.message.submit], self._converse, inputs)
        scope.on([self.clear.click], self._clear, framing, cancels=sending)
        scope.on([self.example.click], self._offer_prompt, framing, cancels=sending)

    def _draw(self, values: Values) -> Values:
        run = named_run(self.context, values[self.context.selected])
        updates: Values = {}
        for picker in self.pickers:
            updates |= picker.follow(values, is_in_use=bool(values[self.talks][0].exchanges))
        if run and not values[self.has_runs_settings]:
            updates |= self._settings_of(run.config) | {self.has_runs_settings: True}
        return updates

    def _settings_of(self, config: RunConfig) -> Values:
        """The decoding that the run is judged with, and the frame of its prompts."""
        sampling, others = config.sampling, _other_settings(config.sampling)
        listed = "" if self.context.for_visitors else " · ".join(others)
        return {
            self.temperature: 0 if config.eval.greedy else min(sampling.temperature, MAX_TEMPERATURE),
            self.top_p: max(sampling.top_p, MIN_TOP_P),
            self.length: min(max(sampling.max_completion_length, REPLY_TOKENS), self.longest),
            self.as_the_run: gr.update(visible=bool(others), label=f"Use the run's other sampling settings. {listed}"),
            self.system: getattr(config.env, "system_prompt", None) or "",
            self.raw: getattr(config.env, "raw_prompt", False),
        }

    def _decoding(self, values: Values) -> Decoding:
        run = self.context.find(values[self.context.selected])
        rest = Decoding.of(run.config.sampling if run and values[self.as_the_run] else Sampling())
        length, temperature, top_p = int(values[self.length]), values[self.temperature], values[self.top_p]
        return replace(rest, max_new_tokens=length, temperature=temperature, top_p=top_p, by_task=())

    def _converse(self, values: Values) -> Iterator[Values]:
        text, pixels, earlier = values[self.message], values[self.picture], values[self.talks]
        if not text.strip():
            yield {self.problem: note("Type a message first.", "plain")}
            return
        try:
            if len(text) > MAX_MESSAGE_CHARACTERS:
                raise InputError(f"A message can have at most {MAX_MESSAGE_CHARACTERS:,} characters.")
            image = None if pixels is None else Image.of(pixels)
            choices = [picker.model(values) for picker in self.pickers]
            talks = []
            for talk, choice in zip(earlier, choices, strict=True):
                talks.append(Conversation([*talk.exchanges, Exchange(text, choice.label, image)]))
            yield self._show(talks, streaming=True) | {self.message: "", self.picture: None, self.problem: ""}
            decoding, seed = self._decoding(values), derive_seed(values[self.seed] or 0, len(talks[0].exchanges))
            streams = []
            for talk, choice in zip(talks, choices, strict=True):
                prompt = talk.prompt(values[self.system], values[self.raw])
                streams.append(self.context.inference.stream(ChatRequest(choice, prompt, decoding, seed)))
            for replies in zip_longest(*streams):
                for talk, reply in zip(talks, replies, strict=True):
                    talk.exchanges[-1].reply = reply or talk.exchanges[-1].reply
                yield self._show(talks, streaming=True)
            yield self._show(talks) | {self.talks: talks}
        except LabError as error:
            yield self._show(earlier) | {self.message: text, self.picture: pixels, self.problem: problem_note(error)}

    def _show(self, talks: list[Conversation], streaming: bool = False) -> Values:
        return {pane: talk.view(streaming) for pane, talk in zip(self.panes, talks, strict=True)}

    def _start_over(self) -> Values:
        talks = [Conversation(), Conversation()]
        return self._show(talks) | {self.talks: talks, self.problem: ""}

    def _clear(self, values: Values) -> Values:
        """Also takes back whatever came with an environment's prompt."""
        updates = self._start_over() | {self.message: "", self.picture: None, self.before_example: None}
        if values[self.before_example]:
            updates[self.system], updates[self.raw] = values[self.before_example]
        return updates

    def _offer_prompt(self, values: Values) -> Iterator[Values]:
        """In a new conversation, as the model met such prompts in training."""
        run_id = values[self.context.selected]
        named_run(self.context, run_id)
        yield {self.problem: note("Loading the task…", "busy")}
        request = SamplePromptRequest(self.context.config_of(run_id), secrets.randbelow(1000))
        prompt = next(self.context.inference.stream(request))
        instructions = [each for each in messages_of(prompt) if each["role"] == "system"]
        text = prompt_text([each for each in messages_of(prompt) if each not in instructions])
        images = images_of(prompt)
        for number, image in enumerate(images):
            text = re.sub(rf"\n?{re.escape(str(image))}\n?", "" if number else MARKER, text)
        yield self._start_over() | {
            self.message: text,
            self.picture: images[0].pixels() if images else None,
            self.system: prompt_text(instructions),
            self.raw: isinstance(prompt, str),
            self.before_example: values[self.before_example] or (values[self.system], values[self.raw]),
        }


def _other_settings(sampling: Sampling) -> list[str]:
    """Those that are in use, like "Min-p: 0.1"."""
    listed = []
    for name in WITHOUT_A_SLIDER:
        spec, value = Sampling.model_fields[name], getattr(sampling, name)
        if value and value != spec.default:
            listed.append(f"{spec.title}: {value}")
    return listed


def _picture_upload() -> gr.Image:
    return gr.Image(
        label="Picture (vision models)",
        type="pil",
        format="png",
        image_mode=None,
        sources=["upload"],
        height=110,
        buttons=[],
        elem_id="picture",
    )


def _environments_picture() -> gr.State:
    """Visitors can neither upload nor fetch a file, so a prompt's picture stays on the server."""
    picture, preview = gr.State(), gr.HTML(visible=False, elem_id="picture")

    def show(pixels: Any) -> Any:
        return gr.update(visible=bool(pixels), value=thumbnails([Image.of(pixels).thumbnail()] if pixels else []))

    picture.change(show, picture, preview, trigger_mode="always_last", **Context.QUIET)
    return picture
