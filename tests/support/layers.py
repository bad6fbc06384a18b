"""Scoring replies with the layers of a config."""

import json
from contextlib import closing

from grpo_lab.core.messages import Reply
from grpo_lab.evaluation.scoring import score_file
from grpo_lab.rewards.registry import BUILT_IN
from grpo_lab.rewards.sample import Sample
from grpo_lab.rollouts.task import Task


def score(layer, text, answer=None, **more):
    return BUILT_IN[layer]().score(Sample("", Reply(text), answer=answer, **more))


def misjudged(layer, answer, right, wrong, **more):
    """Replies are given as one text, with a bar between them."""
    expected = dict.fromkeys(right.split(" | "), 1) | dict.fromkeys(wrong.split(" | "), 0)
    return [text for text, value in expected.items() if score(layer, text, answer, **more) != value]


def scores_for(config, rows, tmp_path):
    file = tmp_path / "lines.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with closing(Task(config)) as task:
        return [line["layers"] for line in score_file(task, file)]
