"""A policy's results by label or by JSON field, as HTML. They name the person's labels, so visitors see none."""

from html import escape

from grpo_lab.evaluation.answer_scores import NO_LABEL_TITLE, LabelScores
from grpo_lab.evaluation.result import Evaluation
from grpo_lab_ui.web.markup import Html, join, table, tag

MISTAKES_SHOWN = 12
MOST_IN_MATRIX = 160
FEW_CLASSES = 20  # up to which the matrix has large cells
NAME_CHARACTERS = 28
CHARACTER_WIDTH = 0.62  # of the font's size, for the monospaced names
RIGHT_COLOUR, WRONG_COLOUR = "#6366f1", "#dc4c3f"


def answers_view(evaluation: Evaluation) -> Html:
    labels = evaluation.labels
    scores = labels or evaluation.fields
    if scores is None:
        return Html("")
    title = f"“{evaluation.judged}” on each {'label, the weakest first' if labels else 'field'}"
    parts = [tag("h3", title), tag("p", scores.summary(), css="muted"), _named_table(scores.table(), names=1)]
    if labels and labels.ignored:
        parts.append(tag("p", "Rare and ignored: ", _name(", ".join(labels.ignored))))
    cards = [tag("div", *parts, css="card")]
    mistakes = labels.mistakes(MISTAKES_SHOWN) if labels else []
    if mistakes:
        cards.append(tag("div", tag("h3", "Its commonest mistakes"), _named_table(mistakes, names=2), css="card"))
    has_matrix = labels and labels.confusion and len(labels.classes) <= MOST_IN_MATRIX
    return join(tag("div", *cards, css="cards"), _matrix_card(labels) if labels and has_matrix else "")


def _named_table(cells: list[list[str]], names: int) -> Html:
    """Its first `names` columns may wrap."""
    header, *rows = cells
    wrapping = []
    for row in rows:
        wrapping.append([*map(_name, row[:names]), *row[names:]])
    return table(header, wrapping)


def _name(text: str) -> Html:
    """It may wrap after an underscore."""
    return tag("span", Html(escape(text).replace("_", "_<wbr>")), css="label-name")


def _matrix_card(labels: LabelScores) -> Html:
    legend = (
        "A row is the right label, and a column the one given. A stronger colour is a larger share of the row, "
        "and red is a mistake."
    )
    matrix = tag("div", _matrix(labels), css="confusion")
    return tag("div", tag("h3", "Confusion matrix"), tag("p", legend, css="muted"), matrix, css="card")


def _matrix(labels: LabelScores) -> Html:
    """Only cells with a count are drawn, so it stays small with many classes."""
    columns = labels.columns()
    cell, font = (30, 12) if len(columns) <= FEW_CLASSES else (12, 9)
    titles = {name: _shortened(name or NO_LABEL_TITLE) for name in columns}
    margin = round(CHARACTER_WIDTH * font * max(map(len, titles.values()))) + 8
    width, height = margin + cell * len(columns), margin + cell * len(labels.confusion)
    shapes = []
    for column, name in enumerate(columns):
        left = margin + cell * column
        if column % 2 == 0:
            shapes.append(f'<rect class="band" x="{left}" y="{margin}" width="{cell}" height="{height - margin}"/>')
        turned = f"translate({left + cell / 2} {margin - 4}) rotate(-90)"
        shapes.append(f'<text transform="{turned}">{escape(titles[name])}</text>')
    for row, (name, counts) in enumerate(labels.confusion.items()):
        top = margin + cell * row
        middle = top + cell / 2
        if row % 2 == 0:
            shapes.append(f'<rect class="band" x="0" y="{top}" width="{width}" height="{cell}"/>')
        shapes.append(f'<text x="{margin - 4}" y="{middle}" text-anchor="end">{escape(titles[name])}</text>')
        total = sum(counts.values())
        for given, count in counts.items():
            left = margin + cell * columns.index(given)
            colour = RIGHT_COLOUR if given == name else WRONG_COLOUR
            tip = escape(f"{name} → {given or NO_LABEL_TITLE}: {count:,} of {total:,}")
            size = min(font, (cell - 1) / CHARACTER_WIDTH / len(str(count)))
            shapes.append(
                f'<g><title>{tip}</title><rect x="{left}" y="{top}" width="{cell}" height="{cell}" fill="{colour}" '
                f'opacity="{0.25 + 0.5 * count / total:.2f}"/>'
                f'<text x="{left + cell / 2}" y="{middle}" text-anchor="middle" font-size="{size:.1f}">'
                f"{count}</text></g>"
            )
    opening = f'<svg role="img" aria-label="Confusion matrix" width="{width}" height="{height}" font-size="{font}">'
    return Html(f"{opening}{''.join(shapes)}</svg>")


def _shortened(name: str) -> str:
    return name if len(name) <= NAME_CHARACTERS else name[: NAME_CHARACTERS - 1] + "…"
