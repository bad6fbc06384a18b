"""Small pieces of HTML. Text from people and models is escaped here, and stays text."""

from collections.abc import Sequence
from html import escape

from grpo_lab.runs.curves import layer_colours

POLICY_COLOURS = {"base": "#8b8f98", "start": "#ca9a04", "trained": "#6366f1", "you": "#e11d74"}
SCRIPTED_COLOUR = "#14b8a6"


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


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), css="lab-table")


def swatch(label: str, colour: str) -> Html:
    return join(tag("i", css="swatch", style=f"background:{colour}"), label)


def layer_labels(layers: Sequence[str]) -> list[Html]:
    """A long name may wrap after an underscore."""
    return [
        swatch(Html(escape(name).replace("_", "_<wbr>")), colour)
        for name, colour in layer_colours(list(layers)).items()
    ]


def policy_label(label: str) -> Html:
    """A label's first word says what kind of policy it is."""
    return swatch(label, POLICY_COLOURS.get(label.split()[0].strip(":").lower(), SCRIPTED_COLOUR))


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
