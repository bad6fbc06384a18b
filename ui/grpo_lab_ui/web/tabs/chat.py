"""Chat: one message, two models, the same settings and random seed."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import gradio as gr

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError, LabError
from grpo_lab.core.images import Image
from grpo_lab.core.messages import Message, Prompt, Reply, images_of, messages_of, prompt_text
from grpo_lab.core.seeds import derive_seed
from grpo_lab.envs.dataset.pictures import MARKER, with_images
from grpo_lab.inference.messages import ChatRequest, SamplePromptRequest
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.markup import Html, note, policy_label, tag, thumbnails
from grpo_lab_ui.web.picker import Picker
from grpo_lab_ui.web.visitors.inference import MAX_REPLY_TOKENS

EMPTY = note("Send a message to both models, or try a prompt from the environment.")
MAX_MESSAGE_CHARACTERS = 200_000


@dataclass
class Exchange:
    message: str
    author: str
    image: Image | None = None
    reply: Reply | None = None

    @cached_property
    def shown(self) -> Html:
        return thumbnails([self.image.thumbnail()] if self.image else [])


@dataclass
class Conversation:
    exchanges: list[Exchange] = field(default_factory=list)

    def prompt(self, system: str, raw: bool) -> Prompt:
        if raw and any(exchange.image for exchange in self.exchanges):
            raise InputError("A picture needs the chat template. Turn raw text off in the settings.")
        if raw:
            return self.exchanges[-1].message
        messages: list[Message] = [{"role": "system", "content": system}] if system.strip() else []
        for exchange in self.exchanges:
            asked = [{"role": "user", "content": exchange.message}]
            messages += with_images(asked, [exchange.image]) if exchange.image else asked
            if exchange.reply:
                messages.append({"role": "assistant", "content": exchange.reply.text})
        return messages

    def view(self, streaming: bool = False) -> Html:
        bubbles = []
        for exchange in self.exchanges:
            reply, live = exchange.reply, streaming and exchange is self.exchanges[-1]
            cut = reply is not None and not reply.finished and not live
            bubbles += [
                tag("div", exchange.shown, exchange.message, css="bubble user"),
                tag(
                    "div",
                    tag("small", policy_label(exchange.author), css="muted"),
                    tag("span", reply.text, css="text") if reply else tag("em", "Loading the model…"),
                    tag("small", "Cut off at the length limit", css="muted") if cut else "",
                    css="bubble assistant",
                ),
            ]
        return tag("div", tag("div", *bubbles), css="card conversation") if bubbles else EMPTY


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


def build(context: Context, tab: gr.Tab) -> None:
    pickers, panes = [], []
    with gr.Row():
        for side, preferred in (("Left", ("base",)), ("Right", ("trained", "start"))):
            with gr.Column():
                pickers.append(Picker(context, tab, f"{side} model", preferred))
                panes.append(gr.HTML(EMPTY, elem_id=f"chat-{side.lower()}"))
    problem = gr.HTML(elem_id="chat-problem")
    with gr.Row(equal_height=True):
        hint = "Enter sends; Shift+Enter starts a new line."
        message = gr.Textbox("", label="Message", placeholder=hint, lines=1, max_lines=8, scale=5, min_width=280)
        picture = _environments_picture() if context.for_visitors else _picture_upload()
    with gr.Row():
        send = gr.Button("Send to both", variant="primary", scale=2)
        example = gr.Button("Try an environment prompt")
        clear = gr.Button("Clear")
    with gr.Accordion("Settings for both models", open=False):
        system = gr.Textbox("", label="System prompt", info="Empty leaves it to the model's chat template.")
        raw = gr.Checkbox(label="Raw text", info="For a base model: it continues the newest message, with no template.")
        with gr.Row():
            temperature = gr.Slider(0, 2, 0.7, step=0.05, label="Temperature", info="0 takes the likeliest token.")
            top_p = gr.Slider(0.05, 1, 1, step=0.05, label="Top-p", info="The share of probability sampled from.")
            longest = MAX_REPLY_TOKENS if context.for_visitors else 2048
            length = gr.Slider(1, longest, 128, step=1, label="Reply tokens", info="A longer reply is cut off.")
            seed = gr.Number(0, precision=0, label="Random seed", info="The same seed repeats the same replies.")
    state = gr.State([Conversation(), Conversation()])

    def converse(values: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        text, earlier = values[message], values[state]
        if not text.strip():
            yield {problem: ""}
            return
        try:
            if len(text) > MAX_MESSAGE_CHARACTERS:
                raise InputError(f"A message can have at most {MAX_MESSAGE_CHARACTERS:,} characters.")
            image = None if values[picture] is None else Image.of(values[picture])
            choices = [picker.model(values) for picker in pickers]
            talks = [
                Conversation([*talk.exchanges, Exchange(text, choice.label, image)])
                for talk, choice in zip(earlier, choices, strict=True)
            ]
            yield show(talks, streaming=True) | {message: "", picture: None, problem: ""}
            decoding = Decoding(int(values[length]), values[temperature], values[top_p])
            turn_seed = derive_seed(values[seed] or 0, len(talks[0].exchanges))
            streams = [
                context.inference.stream(
                    ChatRequest(choice, talk.prompt(values[system], values[raw]), decoding, turn_seed)
                )
                for talk, choice in zip(talks, choices, strict=True)
            ]
            for replies in zip_longest(*streams):
                for talk, reply in zip(talks, replies, strict=True):
                    talk.exchanges[-1].reply = reply or talk.exchanges[-1].reply
                yield show(talks, streaming=True)
            yield show(talks) | {state: talks}
        except LabError as error:
            yield show(earlier) | {message: text, picture: values[picture], problem: note(str(error), "bad")}

    def show(talks: list[Conversation], streaming: bool = False) -> dict[Any, Any]:
        return {pane: talk.view(streaming) for pane, talk in zip(panes, talks, strict=True)}

    def start_over() -> dict[Any, Any]:
        talks = [Conversation(), Conversation()]
        return show(talks) | {state: talks, problem: ""}

    def offer_prompt(run_id: str | None) -> Iterator[dict[Any, Any]]:
        """In a new conversation, as the model met such prompts in training."""
        yield {problem: note("Loading the task…", "busy")}
        request = SamplePromptRequest(context.config_of(run_id), secrets.randbelow(1000))
        try:
            prompt = next(context.inference.stream(request))
        except LabError as error:
            yield {problem: note(str(error), "bad")}
            return
        instructions = [each for each in messages_of(prompt) if each["role"] == "system"]
        text, images = (
            prompt_text([each for each in messages_of(prompt) if each not in instructions]),
            images_of(prompt),
        )
        for number, image in enumerate(images):
            text = re.sub(rf"\n?{re.escape(str(image))}\n?", "" if number else MARKER, text)
        shown = {picture: images[0].pixels() if images else None, raw: isinstance(prompt, str)}
        yield start_over() | shown | {system: prompt_text(instructions), message: text}

    inputs = {message, picture, raw, state, system, temperature, top_p, length, seed}
    inputs |= {control for picker in pickers for control in (picker.run, picker.which)}
    outputs = [*panes, message, picture, raw, system, problem, state]
    sending = gr.on([send.click, message.submit], converse, inputs, outputs, **context.QUIET)
    clear.click(start_over, outputs=outputs, cancels=sending, **context.QUIET)
    example.click(offer_prompt, context.selected, outputs, cancels=sending, **context.QUIET)
