"""Tables in a terminal."""

from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.evaluation.result import Evaluation
from grpo_lab_ui.wording import preflight_facts, preflight_layers


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_evaluation(evaluation: Evaluation, *slices: list[list[str]]) -> None:
    print(evaluation.headline(), evaluation.intervals(), "", sep="\n")
    for rows in filter(None, [evaluation.credits_table(), evaluation.table(), evaluation.figures_table(), *slices]):
        print_table(rows)
        print()
    print(evaluation.method())


def print_preflight(report: Preflight) -> None:
    print_table(preflight_layers(report))
    print()
    print_table(preflight_facts(report))
    print("", *report.notes, *(f"- {finding}" for finding in report.findings), report.verdict(), sep="\n")
