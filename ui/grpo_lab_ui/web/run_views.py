"""A run's status, findings, preflight and groups as HTML."""

from typing import Any

from grpo_lab.diagnosis.findings import Finding, as_overrides
from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Status, duration, pace, phase_and_count
from grpo_lab_ui.web.markup import Html, join, layer_labels, note, prompt_box, reply_cell, score_cell, table, tag
from grpo_lab_ui.wording import preflight_facts, preflight_layers


def status_view(run: Run, status: Status, runs_ahead: int) -> Html:
    progress, running = status.progress, status.state == "running"
    headline = phase_and_count(progress)
    if status.state == "queued":
        headline = f"Waiting for {runs_ahead} earlier run{'s' * (runs_ahead > 1)}" if runs_ahead else "About to start"
    elif running and run.stop_requested:
        headline += " · stopping after this step"
    elif status.state == "failed":
        headline = f"In this phase: {headline}"
    elif status.state == "finished":
        took = f" in {duration(status.seconds_spent)}" if status.seconds_spent else ""
        headline = f"{run.steps_done():,} GRPO steps{took}. Look closer in Evaluate, Chat and Play."
    parts = [tag("p", tag("span", status.state, css=f"state {status.state}"), tag("strong", headline))]
    if running:
        parts += [
            tag("div", tag("div", style=f"width:{progress.share:.1%}"), css="bar"),
            tag("p", " · ".join(pace(progress))),
        ]
    no_kl = [] if run.config.train.beta else ["no KL curve, as β is 0"]
    parts.append(tag("p", " · ".join([run.config.model, *status.setup.values(), *no_kl]), css="muted"))
    if status.notes:
        parts.append(tag("p", " ".join(status.notes), css="muted"))
    if status.failure:
        parts.append(note(f"{status.failure.cause}\n{status.failure.remedy}", "bad"))
    if status.state == "failed":
        parts.append(prompt_box(run.log_ending()))
    return tag("div", *parts, css="card")


def findings_view(findings: list[Finding]) -> Html:
    return join(*map(_finding_view, findings))


def _finding_view(finding: Finding) -> Html:
    changes = [tag("code", text) for text in as_overrides(finding.changes)]
    parts = (tag("strong", finding.title), tag("p", finding.evidence), tag("p", finding.remedy, *changes))
    return tag("div", *parts, css="finding")


def preflight_view(report: Preflight) -> Html:
    header, *rows = preflight_layers(report)
    labels = layer_labels(list(report.layers))
    layers = table(header, [[label, *row[1:]] for label, row in zip(labels, rows, strict=True)])
    return tag(
        "div",
        tag("h3", "Will it learn?"),
        note(report.verdict(), "plain" if report.findings else "good"),
        findings_view(report.findings),
        tag("div", layers, table(["Measured", ""], preflight_facts(report)), css="cards"),
        tag("p", " ".join(report.notes), css="muted"),
        css="card",
    )


def _turn_cell(turn: dict[str, Any]) -> Html:
    reply = reply_cell(turn["text"], turn["finished"])
    if "observation" not in turn:
        return reply
    return tag(
        "div", tag("details", tag("summary", "then it saw…", css="muted"), prompt_box(turn["observation"])), reply
    )


def group_view(group: dict[str, Any], layers: list[str]) -> Html:
    """Best first, with rollouts that are the same in every way on one row."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for rollout in sorted(group["rollouts"], key=lambda rollout: -rollout["advantage"]):
        alike.setdefault(str(rollout), []).append(rollout)
    rows = []
    for rollout, *others in alike.values():
        count = tag("span", f" × {len(others) + 1}", css="muted") if others else ""
        replies = join(*map(_turn_cell, rollout["replies"]), count)
        scores = [score_cell(rollout["layers"].get(name)) for name in layers]
        rows.append([replies, f"{rollout['advantage']:+z.2f}", score_cell(rollout["total"]), *scores])
    header = ["Completion", "Adv.", "Total", *layer_labels(layers)]
    return tag("div", prompt_box(group["prompt"], group.get("images", ())), table(header, rows), css="card")
