"""One pane of Chat: what was said, as the model is given it and as it is shown."""

from dataclasses import dataclass, field
from functools import cached_property

from grpo_lab.core.errors import InputError
from grpo_lab.core.images import Image
from grpo_lab.core.messages import Message, Prompt, Reply
from grpo_lab.envs.dataset.pictures import with_images
from grpo_lab_ui.web.markup import Html, note, policy_label, tag, thumbnails

EMPTY = note("Send a message to both models, or try a prompt from the environment.")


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
            raise InputError("A picture needs the chat template. Untick Raw text.")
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
