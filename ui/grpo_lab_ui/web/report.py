"""A run's report: one page that needs no network, with its rows as CSV and its charts as pictures."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path

from grpo_lab.config.loading import to_toml, without_local_paths
from grpo_lab.core.errors import InputError
from grpo_lab.diagnosis.findings import findings_of
from grpo_lab.evaluation.breakdown import MAX_SLICES, column_names, write_csv
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import Rows, read_rows
from grpo_lab.runs.curves import Chart, charts_of
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.answer_views import answers_view
from grpo_lab_ui.web.evaluation_views import changes_view, earlier_note, evaluation_view, slices_view
from grpo_lab_ui.web.markup import Html, join, tag
from grpo_lab_ui.web.run_views import findings_view

PAGE, ROWS = "report.html", "rows.csv"
STYLES = [Path(__file__).parent / "static" / name for name in ("report.css", "style.css", "evaluation.css")]
COLUMNS_SLICED = 4


def write_report(run: Run, evaluation: Evaluation, folder: Path, columns: Sequence[str] = (), rival: str = "") -> Path:
    """Returns the page's path.

    With no `columns`, it slices by those that have few values. With no `rival`, it looks closer against the reference.
    """
    check_unchanged(run)
    rows, judged, rival = read_rows(run, evaluation), evaluation.judged, rival or evaluation.reference
    if rows is None:
        raise InputError("This evaluation was stored without its rows. Evaluate again.")
    closer = []
    if evaluation.paired:
        closer = [slices_view(rows, column, judged, rival) for column in columns or _columns_with_few_values(rows)]
        closer.append(changes_view(rows, judged, rival))
    (folder / "charts").mkdir(parents=True, exist_ok=True)
    tasks = {"main": rows}
    for name, other in evaluation.other_tasks.items():
        other_rows = read_rows(run, other)
        if other_rows:
            tasks[name] = other_rows
    write_csv(tasks, folder / ROWS)

    config = without_local_paths(run.config)
    body = join(
        tag("h1", run.label()),
        tag("p", f"{config.model} on {config.env.name}, trained with GRPO Lab.", css="muted"),
        earlier_note(run, evaluation),
        evaluation_view(evaluation),
        answers_view(evaluation),
        findings_view(findings_of(run)),
        tag("div", *(_picture(chart, run, folder) for chart in charts_of(run)), css="charts"),
        *closer,
        tag("details", tag("summary", "Settings"), tag("pre", to_toml(config))),
    )
    styles = "".join(path.read_text(encoding="utf-8") for path in STYLES)
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{tag("title", run.label())}'
    page = f'<!doctype html>\n<html lang="en">{head}<style>{styles}</style>{tag("body", body, css="stack")}</html>\n'
    (folder / PAGE).write_text(page, encoding="utf-8")
    return folder / PAGE


def _columns_with_few_values(rows: Rows) -> list[str]:
    counts = {name: len({case.columns.get(name) for case in rows.cases}) for name in column_names(rows)}
    most = min(MAX_SLICES, len(rows.cases) // 2)
    return [name for name, count in counts.items() if 1 < count <= most][:COLUMNS_SLICED]


def _picture(chart: Chart, run: Run, folder: Path) -> Html:
    from grpo_lab.hub.curves import save_curves  # brings in matplotlib, which the first page should not wait for

    path = folder / "charts" / f"{chart.key.replace('/', '-')}.png"
    save_curves([chart], path, run.id)
    return Html(
        f'<img alt="{escape(chart.title)}" src="data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}">'
    )
