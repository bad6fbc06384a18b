"""The Train tab's two pages as HTML: the three ways in, and a draft's plan."""

from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from grpo_lab.config.loading import preset_description, preset_names
from grpo_lab.core.errors import ConfigError, LabError
from grpo_lab.core.hardware import describe_hardware
from grpo_lab.diagnosis.preview import Preview
from grpo_lab.envs.dataset.tables import SUFFIXES
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.runs.status import duration, phase_and_count
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.form.controls import Controls
from grpo_lab_ui.web.form.demos import DEMOS, preset_for, time_of
from grpo_lab_ui.web.form.draft import TEXT_FIELDS, Draft
from grpo_lab_ui.web.form.jobs import Job
from grpo_lab_ui.web.form.labels import in_page_words, label_of, value_in_words
from grpo_lab_ui.web.form.names import default_name, task_title, variants_of
from grpo_lab_ui.web.form.stages import COLUMNS
from grpo_lab_ui.web.form.storage import FormState
from grpo_lab_ui.web.form.summary import runs_line, summary_lines
from grpo_lab_ui.web.form.work import DraftWork, Resolved, findings_in
from grpo_lab_ui.web.markup import Html
from grpo_lab_ui.web.run_views import findings_view, group_view, preflight_view

FILES = Path(__file__).parents[1] / "static" / "train"
NOT_OFFERED = ("own-data",)  # bringing a file takes its place


def _trusting_html(value: Any) -> Any:
    return Markup(value) if isinstance(value, Html) else value


TEMPLATES = Environment(
    loader=FileSystemLoader(FILES),
    autoescape=True,
    finalize=_trusting_html,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(findings_view=findings_view, group_view=group_view, preflight_view=preflight_view)
TEMPLATES.filters.update(phase_and_count=phase_and_count)
TEMPLATES.tests.update(about_layers=lambda key: key.startswith("rewards"))


class Card(NamedTuple):
    name: str
    title: str
    about: str
    preset: str
    time: str | None


class Problem(NamedTuple):
    key: str  # empty if it is no setting's
    label: str
    message: str


def ways_page(state: FormState, store: RunStore) -> str:
    demos = []
    for name, demo in DEMOS.items():
        preset = preset_for(demo)
        demos.append(Card(name, demo.title, ENVIRONMENTS[name].description, preset, time_of(preset, store)))
    return TEMPLATES.get_template("ways.html").render(
        notice=in_page_words(state.notice),
        draft_title=_title(state.draft),
        demos=demos,
        presets={name: preset_description(name) for name in preset_names() if name not in NOT_OFFERED},
        hardware=describe_hardware(),
        suffixes=SUFFIXES,
    )


def plan_page(state: FormState, draft: Draft, work: DraftWork) -> tuple[str, bool]:
    """With whether work is still going on, in which case the browser asks again."""
    resolved = work.resolve(draft)
    jobs = {kind: work.job(kind, draft) for kind in ("check", "bench")}
    jobs["start"] = work.jobs.find(("start", state.start_id))
    # After the plan, from which it would take a core.
    has_preview = (state.wants_preview or draft.is_planned) and not resolved.is_planning
    jobs["preview"] = work.preview(draft, resolved) if has_preview else None
    # Before anything is drawn: a job that ends in between then gets one more look.
    is_busy = resolved.is_planning or any(job and job.is_running for job in jobs.values())
    refusal = jobs["start"].error if jobs["start"] else None
    is_starting = jobs["start"] is not None and refusal is None

    error = resolved.error or refusal
    variants = []
    if resolved.config:
        try:
            variants = list(variants_of(draft, resolved.config))
        except LabError as sweep_error:
            error = sweep_error
    problems = _problems(error, draft)
    preview = (jobs["preview"] and jobs["preview"].result) or Preview()
    known = work.known_about_source(draft, jobs["preview"])
    controls = Controls(draft, resolved, known, {problem.key: problem.message for problem in problems})
    lines = summary_lines(controls.settings, resolved.plan, draft.is_planned)
    lines.append(runs_line(draft.sweep_lists, variants))
    html = TEMPLATES.get_template("plan.html").render(
        state=state,
        draft=draft,
        resolved=resolved,
        jobs=jobs,
        is_starting=is_starting,
        controls=controls,
        preview=preview,
        problems=problems,
        title=_title(draft),
        previous_title="" if state.previous == draft else _title(state.previous),
        lines=lines,
        run_count=len(variants),
        changes=_changes(draft),
        time=_time(draft, resolved, jobs["check"], work.store),
        default_name=default_name(controls.settings),
        findings=findings_in(jobs["check"]) if jobs["check"] else [],
        stage_columns=COLUMNS,
        stages=draft.stage_rows(resolved.chosen),
        in_words=lambda message: in_page_words(message, draft.env_name),
    )
    return html, is_busy or is_starting


def _title(draft: Draft | None) -> str:
    return task_title(draft.base | draft.edits) if draft else ""


def _problems(error: LabError | None, draft: Draft) -> list[Problem]:
    if not isinstance(error, ConfigError):
        return [Problem("", "", in_page_words(error, draft.env_name))] if error else []
    problems = []
    for key, message in error.problems.items():
        label = TEXT_FIELDS[key].title if key in TEXT_FIELDS else label_of(key, draft.env_name)
        problems.append(Problem(key, label or key, in_page_words(message, draft.env_name)))
    return problems


def _changes(draft: Draft) -> dict[str, str]:
    """By key, each edit in a few words."""
    changes = {}
    for key, value in draft.changes.items():
        label = label_of(key, draft.env_name) or key
        changes[key] = label if key == "stages" else f"{label}: {value_in_words(value)}"
    return changes


def _time(draft: Draft, resolved: Resolved, check: Job | None, store: RunStore) -> tuple[str, str]:
    """How long a run takes on this machine, and how that is known."""
    if check and check.result:
        return _about(check.result.projected_seconds), "Measured by the check."
    if resolved.config is None:
        return "", ""
    if resolved.plan and resolved.plan.projected_seconds:
        return _about(resolved.plan.projected_seconds), "Projected from a short look at the model."
    if resolved.config.train.max_minutes:
        return f"Up to {resolved.config.train.max_minutes:g} min", "That is the time budget."
    as_it_came = draft.preset and not draft.edits
    estimate = time_of(draft.preset, store) if as_it_came else None
    if estimate:
        return estimate, "For this machine, without the model’s download."
    return "", "" if draft.is_planned else "“Check first” measures how long it will take."


def _about(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"About {duration(60 * minutes).removesuffix(' 0 s')}"
