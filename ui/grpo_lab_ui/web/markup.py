"""Small pieces of HTML. Text from people and models is escaped here, and stays text."""

import re
from collections.abc import Sequence
from html import escape

from grpo_lab.runs.curves import START_COLOUR, TRAINED_COLOUR, layer_colours

# No reward layer has any of these.
POLICY_COLOURS = {
    "base": "#8b8f98",
    "start": START_COLOUR,
    **dict.fromkeys(("trained", "recommended", "best", "step"), TRAINED_COLOUR),
    "you": "#e11d74",
    "constant": "#b8a58c",
    "random": "#7fa6c9",
    "heuristic": "#14b8a6",
    "oracle": "#15803d",
    "exploit": "#b45353",
}
OTHER_POLICY_COLOUR = "#9d6bb5"


class Html(str):
    """Markup that is already safe."""


def tag(name: str, *children: str, css: str = "", style: str = "") -> Html:
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in (("class", css), ("style", style)) if value)
    return Html(f"<{name}{attributes}>{join(*children)}</{name}>")


def join(*parts: str) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def note(text: str, kind: str = "empty") -> Html:
    """`kind` is empty, plain, busy, good or bad."""
    return tag("div", text, css=f"note {kind}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]], css: str = "") -> Html:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), css=f"lab-table {css}".strip())


def swatch(label: str, colour: str) -> Html:
    return join(tag("i", css="swatch", style=f"background:{colour}"), label)


def layer_labels(layers: Sequence[str]) -> list[Html]:
    """A long name may wrap after an underscore."""
    return [
        swatch(Html(escape(name).replace("_", "_<wbr>")), colour)
        for name, colour in layer_colours(list(layers)).items()
    ]


def policy_colour(label: str) -> str:
    """A label's first word says what kind of policy it is, in Evaluate's names and in Chat's and Play's alike."""
    kind = re.split(r"[\s:/]", label.removeprefix("Scripted: "))[0]
    return POLICY_COLOURS.get(kind.lower(), OTHER_POLICY_COLOUR)


def policy_label(label: str) -> Html:
    return swatch(label, policy_colour(label))


def reply_cell(text: str, finished: bool) -> Html:
    return join(tag("span", text, css="reply"), "" if finished else tag("em", " cut off", css="muted"))


def score_cell(score: float | None) -> str:
    return "–" if score is None else f"{score:z.2f}"


def thumbnails(urls: Sequence[str]) -> Html:
    images = (
        Html(f'<img alt="The prompt’s image" src="{escape(url)}">') for url in urls if url.startswith("data:image/")
    )
    return tag("div", *images, css="thumbnails") if urls else Html("")


def prompt_box(text: str, images: Sequence[str] = ()) -> Html:
    """Scrolled to its end, where prompts differ."""
    return join(thumbnails(images), tag("div", tag("div", text), css="prompt"))
