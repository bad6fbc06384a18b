"""An evaluation as HTML, for Monitor, Evaluate and the report."""

from itertools import zip_longest

from grpo_lab.evaluation.bars import Scale
from grpo_lab.evaluation.breakdown import largest_changes, slice_table
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import Rows, has_trained_since
from grpo_lab.evaluation.trials import Attempt
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.markup import (
    Html,
    join,
    layer_labels,
    note,
    policy_colour,
    policy_label,
    prompt_box,
    reply_cell,
    score_cell,
    table,
    tag,
)

CHANGES_SHOWN = 5
SAMPLES_SHOWN = 4
TERMS = "Base is the model as it came, and start is where GRPO began, after any supervised tuning."
SCRIPTS = (
    "Constant is the best single reply, heuristic a sensible script, and oracle a script that sees hidden state. "
    "An exploit tries to game the reward."
)


def summary_view(evaluation: Evaluation, *details: str) -> Html:
    header, *lines = evaluation.credits_table()
    credits = [[tag("span", cell, css="phrase") for cell in line] for line in lines]
    verdict = join(tag("strong", evaluation.headline(), css="headline"), evaluation.intervals())
    return tag(
        "div",
        tag("h3", "Did it improve?"),
        note(verdict, _tone(evaluation)),
        _chart(evaluation),
        table(header, credits) if credits else "",
        *details,
        tag("p", evaluation.method(), " ", TERMS, css="muted phrase"),
        css="card verdict",
    )


def _tone(evaluation: Evaluation) -> str:
    if evaluation.overall_gain.direction < 0:
        return "bad"
    has_a_catch = evaluation.gain.direction < 0 or (evaluation.labels and evaluation.labels.ignored)
    return "good" if evaluation.improved and not has_a_catch else "plain"


def _chart(evaluation: Evaluation) -> Html:
    measure, bars = evaluation.main_measure, evaluation.bars()
    scale = Scale.of(bars, measure)
    cells = []
    for bar in bars:
        is_judged = evaluation.judged in bar.policies
        marks = join(
            tag("i", css="zero", style=_placed(scale, 0.0, 0.0)),
            tag("i", style=f"{_placed(scale, 0.0, bar.value.mean)};background:{policy_colour(bar.policies[0])}"),
            tag("i", css="whisker", style=_placed(scale, bar.value.low, bar.value.high)),
        )
        emphasis = "strong" if is_judged else "span"
        cells += [tag(emphasis, bar.label), tag("div", marks), tag(emphasis, bar.written)]
    caption = f"{measure.title} of each policy" + (", with its own 95% interval" if evaluation.measure else "")
    return tag("figure", tag("figcaption", caption, css="muted"), tag("div", *cells), css="policy-chart")


def _placed(scale: Scale, first: float, second: float) -> str:
    start, end = scale.span(first, second)
    return f"left:{start:.2%};width:{end - start:.2%}"


def evaluation_view(evaluation: Evaluation) -> Html:
    figures = evaluation.figures_table()
    others = [
        tag("div", tag("h3", f"On {name}"), _policies(other), tag("p", other.method(), css="muted"), css="card")
        for name, other in evaluation.other_tasks.items()
    ]
    folded = figures and tag("details", tag("summary", "The environment’s own figures"), table(figures[0], figures[1:]))
    scripts = tag("p", SCRIPTS, css="muted") if evaluation.policies.keys() & {"constant", "heuristic", "oracle"} else ""
    return tag("div", summary_view(evaluation, _policies(evaluation), scripts, folded or ""), *others, css="stack")


def earlier_note(run: Run, evaluation: Evaluation) -> Html:
    """Empty if the run is as it was then."""
    if not has_trained_since(run, evaluation):
        return Html("")
    steps = f"This result is from GRPO step {evaluation.step:,}, and the run has since reached {run.steps_done():,}"
    return note(f"{steps}. It is not the verdict on the run as it is now.", "bad")


def _policies(evaluation: Evaluation) -> Html:
    header, *rows = evaluation.table()
    layers = list(evaluation.policies[evaluation.judged].layers)
    return table(
        [*header[: -len(layers)], *layer_labels(layers)], [[policy_label(name), *rest] for name, *rest in rows]
    )


def slices_view(rows: Rows, column: str, judged: str, rival: str) -> Html:
    header, *lines = slice_table(rows, column, judged, rival)
    caution = "Among many slices, about one in twenty will seem to differ by chance."
    lines = [[tag("span", label, css="reply"), *rest] for label, *rest in lines]
    return tag("div", tag("h3", f"By {column}"), table(header, lines), tag("p", caution, css="muted"), css="card")


def changes_view(rows: Rows, judged: str, rival: str) -> Html:
    """The problems that changed most, each opening on both policies' replies. The largest starts open."""
    cards = []
    for title, changes in largest_changes(rows, judged, rival, CHANGES_SHOWN).items():
        folds = [_change(rows, *change, (rival, judged), not place) for place, change in enumerate(changes)]
        cards.append(
            tag("div", tag("h3", f"{title} against {rival}"), *folds or [tag("p", "None.", css="muted")], css="card")
        )
    return tag("div", *cards, css="cards")


def _change(rows: Rows, problem: int, gain: float, names: tuple[str, str], is_open: bool) -> Html:
    case = rows.cases[problem]
    sides = (
        tag("div", policy_label(name), *map(_attempt, rows.trials[name].attempts[problem][:SAMPLES_SHOWN]))
        for name in names
    )
    content = join(
        tag("summary", f"Problem {problem + 1}: {gain:+.3f}"),
        prompt_box(case.prompt, case.images),
        tag("p", "Answer: ", tag("span", case.answer, css="reply"), css="muted") if case.answer else "",
        tag("div", *sides, css="sides"),
    )
    return Html(f"<details{' open' * is_open}>{content}</details>")


def _attempt(attempt: Attempt) -> Html:
    cells = {name: score_cell(score) for name, score in attempt.layers.items()}
    missing = {name: f"missing, counted as {score_cell(value)}" for name, value in attempt.stand_ins.items()}
    scores = ", ".join(f"{name} {cell}" for name, cell in (cells | missing).items())
    turns = []
    for number, (seen, reply) in enumerate(zip_longest(["", *attempt.observations], attempt.replies), start=1):
        turns.append(tag("span", seen, css="observation") if seen else "")
        turns.append(reply_cell(reply, attempt.finished or number < len(attempt.replies)))
    total = tag("small", f"Total {score_cell(attempt.total)}: {scores}", css="muted")
    return tag("div", tag("div", *turns, css="transcript"), total, css="attempt")
