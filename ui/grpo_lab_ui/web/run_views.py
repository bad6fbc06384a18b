"""A run's status, findings, preflight and groups as HTML."""

from collections.abc import Mapping
from typing import Any

from grpo_lab.diagnosis.findings import Finding
from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Status, duration, pace, phase_and_count
from grpo_lab_ui.web.form.labels import changes_in_page_words, in_page_words
from grpo_lab_ui.web.markup import Html, join, layer_labels, note, prompt_box, reply_cell, score_cell, table, tag
from grpo_lab_ui.web.reward_parts import RewardParts
from grpo_lab_ui.web.run_words import recommendation, steps_taken
from grpo_lab_ui.wording import preflight_facts, preflight_layers


def status_view(run: Run, status: Status, runs_ahead: int) -> Html:
    config, state = run.config, status.state
    parts = [tag("p", tag("span", state, css=f"state {state}"), tag("strong", _headline(run, status, runs_ahead)))]
    if state == "running":
        parts.append(tag("div", tag("div", style=f"width:{status.progress.share:.1%}"), css="bar"))
        parts.append(tag("p", " · ".join(pace(status.progress))))
    if status.failure:
        parts.append(note(in_page_words(f"{status.failure.cause}\n{status.failure.remedy}", config.env.name), "bad"))
    other_notes = []
    for text in status.notes:
        worded = in_page_words(text, config.env.name)
        if text in status.early_ends:
            parts.append(tag("div", worded, css="finding early-end"))
        else:
            other_notes.append(worded)
    if state == "finished":
        parts.append(tag("p", recommendation(run), " Look closer in Evaluate, Chat and Play."))
    no_kl = ["no KL curve, as β is 0"] if run.steps_done() and not config.train.beta else []
    parts.append(tag("p", " · ".join([config.model, *status.setup.values(), *no_kl]), css="muted"))
    if other_notes:
        parts.append(tag("p", " ".join(other_notes), css="muted"))
    if state == "failed" and run.log_ending():
        parts.append(tag("details", tag("summary", "The end of its log", css="muted"), prompt_box(run.log_ending())))
    return tag("div", *parts, css="card")


def _headline(run: Run, status: Status, runs_ahead: int) -> str:
    phase = phase_and_count(status.progress)
    if status.state == "queued":
        return f"Waiting for {runs_ahead} earlier run{'s' * (runs_ahead > 1)}" if runs_ahead else "About to start"
    if status.state == "running" and run.stop_requested:
        return f"{phase} · stopping after this step"
    if status.state == "failed":
        return f"In this phase: {phase}"
    if status.state == "finished":
        took = f" in {duration(status.seconds_spent)}" if status.seconds_spent else ""
        return f"{steps_taken(run, run.steps_done())}{took}"
    return phase


def findings_view(findings: list[Finding]) -> Html:
    return join(*map(_finding_view, findings))


def _finding_view(finding: Finding) -> Html:
    changes = [tag("code", text) for text in changes_in_page_words(finding.changes)]
    remedy = tag("p", in_page_words(finding.remedy), *changes)
    parts = (tag("strong", finding.title), tag("p", finding.evidence), remedy)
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


def group_view(group: dict[str, Any], weights: Mapping[str, float]) -> Html:
    """Best first, with rollouts that are the same in every way on one row."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for rollout in sorted(group["rollouts"], key=lambda rollout: -rollout["advantage"]):
        alike.setdefault(str(rollout), []).append(rollout)
    parts = RewardParts(weights, [rollout["layers"] for rollout in group["rollouts"]])
    rows = []
    for rollout, *others in alike.values():
        count = tag("small", f" × {len(others) + 1}", css="muted") if others else ""
        what = join(*map(_turn_cell, rollout["replies"]), count, parts.view(rollout["layers"]))
        rows.append([what, f"{rollout['advantage']:+z.2f}", tag("b", score_cell(rollout["total"]))])
    scored = table(["Reply, and its total’s weighted parts", "Adv.", "Total"], rows, css="scored")
    return tag("div", prompt_box(group["prompt"], group.get("images", ())), scored, css="card")
