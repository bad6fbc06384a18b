"""Tables in a terminal."""

from unicodedata import category

from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.evaluation.bars import text_chart
from grpo_lab.evaluation.result import Evaluation
from grpo_lab_ui.wording import preflight_facts, preflight_layers

MOST_NAMES = 20  # labels or fields that are listed
MOST_IN_MATRIX = 8
MISTAKES_SHOWN = 10


def print_table(rows: list[list[str]]) -> None:
    rows = [[_on_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _on_one_line(cell: str) -> str:
    """A cell of someone's data must not be able to steer the terminal."""
    return "".join(" " if category(character) == "Cc" else character for character in cell)


def print_evaluation(evaluation: Evaluation, *slices: list[list[str]]) -> None:
    print(evaluation.headline(), evaluation.intervals(), sep="\n", end="\n\n")
    print(*text_chart(evaluation.bars(), evaluation.main_measure), sep="\n", end="\n\n")
    _print_tables(evaluation.credits_table(), evaluation.table(), evaluation.figures_table())
    scores = evaluation.labels or evaluation.fields
    if scores:
        print(scores.summary())
        header, *rows = scores.table()
        print_table([header, *rows[:MOST_NAMES]])
        if len(rows) > MOST_NAMES:
            print(f"The other {len(rows) - MOST_NAMES:,} are in the report, and in --json.")
        print()
    labels = evaluation.labels
    if labels and labels.confusion:
        _print_tables(labels.matrix() if len(labels.classes) <= MOST_IN_MATRIX else labels.mistakes(MISTAKES_SHOWN))
    _print_tables(*slices)
    print(evaluation.method())


def _print_tables(*tables: list[list[str]]) -> None:
    for rows in tables:
        if len(rows) > 1:
            print_table(rows)
            print()


def print_preflight(report: Preflight) -> None:
    print_table(preflight_layers(report))
    print()
    print_table(preflight_facts(report))
    print("", *report.notes, *(f"- {finding}" for finding in report.findings), report.verdict(), sep="\n")
