"""A run's status, evaluation and newest groups as HTML."""

from typing import Any

from engine.evaluation.result import Evaluation, policy_table
from engine.runs.run import Run
from engine.runs.status import Status
from ui.markup import (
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
from ui.wording import pace, phase_and_count

GROUPS_SHOWN = 4
ROLLOUTS_SHOWN = 32


def status_view(run: Run, status: Status, runs_ahead: int) -> Html:
    progress, running = status.progress, status.state == "running"
    headline = phase_and_count(progress)
    if status.state == "queued":
        headline = f"Waiting for {runs_ahead} earlier run{'s' * (runs_ahead > 1)}" if runs_ahead else "About to start"
    elif running and run.stop_requested:
        headline += " · stopping after this step"
    elif status.state == "finished":
        headline = f"{run.saved_step():,} GRPO steps. Try it in Chat and Play, or publish it."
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


def evaluation_view(evaluation: Evaluation) -> Html:
    header, *rows = policy_table(evaluation.policies, evaluation.trained_vs)
    layers = list(evaluation.policies["trained"].layers)
    shown = {name: score for name, score in evaluation.policies.items() if not name.startswith("exploit/")}
    figures = [
        [figure, *(score_cell(score.figures.get(figure)) for score in shown.values())]
        for figure in evaluation.policies["trained"].figures
    ]
    details = join(
        table(
            [*header[: -len(layers)], *layer_labels(layers)],
            [[policy_label(name), *rest] for name, *rest in rows],
        ),
        table(["Figure", *map(policy_label, shown)], figures) if figures else "",
    )
    return tag(
        "div",
        tag("h3", "Did it improve?"),
        note(evaluation.verdict(), "good" if evaluation.improved else "plain"),
        table(
            ["Where the gain came from", "Difference"],
            [[name, str(gain)] for name, gain in evaluation.credits().items()],
        ),
        tag("details", tag("summary", "Every policy, layer and figure"), details),
        tag("p", evaluation.method(), css="muted"),
        css="card",
    )


def groups_view(record: dict[str, Any], layers: list[str]) -> Html:
    groups = record["groups"][:GROUPS_SHOWN]
    title = f"Newest groups: step {record['step']}, {len(groups)} of {len(record['groups'])}"
    return join(tag("h3", title), tag("div", *(group_view(group, layers) for group in groups), css="cards"))


def group_view(group: dict[str, Any], layers: list[str]) -> Html:
    rows = [
        [
            join(*(reply_cell(reply["text"], reply["finished"]) for reply in rollout["replies"])),
            f"{rollout['advantage']:+.2f}",
            score_cell(rollout["total"]),
            *(score_cell(rollout["layers"].get(name)) for name in layers),
        ]
        for rollout in sorted(group["rollouts"][:ROLLOUTS_SHOWN], key=lambda rollout: -rollout["advantage"])
    ]
    header = ["Completion", "Adv.", "Total", *layer_labels(layers)]
    return tag("div", prompt_box(group["prompt"]), table(header, rows), css="card")
