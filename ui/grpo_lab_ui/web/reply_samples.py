"""A typical reply from a few steps of a run, to be read beside its curves."""

from statistics import fmean
from typing import Any

from grpo_lab.runs.rollout_log import Record, step_rollouts
from grpo_lab.runs.run import Run
from grpo_lab_ui.web.markup import Html, prompt_box, reply_cell, score_cell, tag

EXPLANATION = "From each step, the reply whose reward is nearest to that step’s mean. Each step has its own prompts."
TURNS_SHOWN = 3


def samples_view(run: Run) -> Html:
    records = [step_rollouts(run, step) for step in _steps_to_show(run.steps_done())]
    samples = [_sample(record) for record in records if record]
    if not samples:
        return Html("")
    heading = tag("p", tag("strong", "How the replies change. "), tag("span", EXPLANATION, css="muted"))
    return tag("div", heading, tag("div", *samples, css="samples"), css="card")


def _steps_to_show(done: int) -> list[int]:
    """The first, the newest, and two powers of 2 between them, which stay put for long enough to be read."""
    if not done:
        return []
    later = 1 << max(0, (done * 3 // 4).bit_length() - 1)
    return sorted({1, max(1, later // 4), later, done})


def _sample(record: Record) -> Html:
    pairs: list[tuple[Record, Record]] = []
    for group in record["groups"]:
        pairs += [(group, rollout) for rollout in group["rollouts"]]
    mean = fmean(rollout["total"] for _, rollout in pairs)
    group, rollout = min(pairs, key=lambda pair: abs(pair[1]["total"] - mean))
    turns: list[Any] = rollout["replies"]
    replies = [tag("div", reply_cell(turn["text"], turn["finished"])) for turn in turns[:TURNS_SHOWN]]
    more = len(turns) - TURNS_SHOWN
    return tag(
        "div",
        tag("p", tag("strong", f"Step {record['step']:,}"), f" · reward {score_cell(rollout['total'])}"),
        prompt_box(group["prompt"], group.get("images", ())),
        tag("div", *replies, tag("small", f"and {more} more turns", css="muted") if more > 0 else "", css="said"),
        css="sample",
    )
