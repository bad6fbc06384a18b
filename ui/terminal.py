"""Tables and progress in a terminal."""

import sys
import time

from tqdm import tqdm

from engine.diagnosis.preflight import Preflight
from engine.evaluation.result import Evaluation
from engine.runs.run import Run
from engine.runs.status import ACTIVE, Status
from ui.wording import pace, phase_and_count, preflight_facts, preflight_layers

POLL_SECONDS = 0.2
LOG_SECONDS = 10  # between lines, when stderr is a file and cannot be redrawn


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_evaluation(evaluation: Evaluation, *slices: list[list[str]]) -> None:
    credits = [[name, str(gain)] for name, gain in evaluation.credits().items()]
    for rows in filter(None, [evaluation.table(), evaluation.figures_table(), *slices, credits]):
        print_table(rows)
        print()
    print(f"{evaluation.method()}\n{evaluation.verdict()}")


def print_preflight(report: Preflight) -> None:
    print_table(preflight_layers(report))
    print()
    print_table(preflight_facts(report))
    print("", *report.notes, *(f"- {finding}" for finding in report.findings), report.verdict(), sep="\n")


def watch(run: Run) -> Status:
    """Show the run's progress on stderr until it ends."""
    drawn, phase = 0.0, ""
    with tqdm(total=1, bar_format="{bar:20} {desc}", leave=False, dynamic_ncols=True) as bar:
        while (status := run.status()).state in ACTIVE:
            progress, now = status.progress, time.monotonic()
            if sys.stderr.isatty() or progress.phase != phase or now - drawn > LOG_SECONDS:
                drawn, phase = now, progress.phase
                bar.n = progress.share
                running = ", ".join([phase_and_count(progress), *pace(progress)])
                bar.set_description_str("Queued" if status.state == "queued" else running)
            time.sleep(POLL_SECONDS)
    return status
