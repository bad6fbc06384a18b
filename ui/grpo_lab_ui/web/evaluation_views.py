"""An evaluation as HTML, for Monitor, Evaluate and the report."""

from grpo_lab.evaluation.breakdown import largest_changes, slice_table
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import Rows
from grpo_lab.evaluation.trials import Attempt
from grpo_lab_ui.web.markup import (
    Html,
    join,
    layer_labels,
    note,
    policy_label,
    prompt_box,
    reply_cell,
    score_cell,
    table,
    tag,
)

CHANGES_SHOWN = 5
SAMPLES_SHOWN = 4
TERMS = "Base is the model as it came, and start is where GRPO began, after any warm start."
SCRIPTS = (
    "Constant is the best single reply, heuristic a sensible script, and oracle a script that sees hidden state. "
    "An exploit tries to game the reward."
)


def summary_view(evaluation: Evaluation, *details: str) -> Html:
    header, *lines = evaluation.credits_table()
    credits = [[tag("span", name, css="phrase"), *gains] for name, *gains in lines]
    otherwise = "bad" if evaluation.overall_gain.direction < 0 else "plain"
    return tag(
        "div",
        tag("h3", "Did it improve?"),
        note(evaluation.verdict(), "good" if evaluation.improved else otherwise),
        table(header, credits),
        *details,
        tag("p", evaluation.method(), " ", TERMS, css="muted"),
        css="card",
    )


def evaluation_view(evaluation: Evaluation) -> Html:
    figures = evaluation.figures_table()
    others = [
        tag("div", tag("h3", f"On {name}"), _policies(other), tag("p", other.method(), css="muted"), css="card")
        for name, other in evaluation.other_tasks.items()
    ]
    folded = figures and tag("details", tag("summary", "The environment’s own figures"), table(figures[0], figures[1:]))
    scripts = tag("p", SCRIPTS, css="muted") if evaluation.policies.keys() & {"constant", "heuristic", "oracle"} else ""
    return tag("div", summary_view(evaluation, _policies(evaluation), scripts, folded or ""), *others, css="stack")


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
        cards.append(tag("div", tag("h3", title), *folds or [tag("p", "None.", css="muted")], css="card"))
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
    reply = reply_cell("\n".join(attempt.replies), attempt.finished)
    return tag("div", reply, tag("small", f"Total {score_cell(attempt.total)}: {scores}", css="muted"), css="attempt")
