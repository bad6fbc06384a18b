"""Scoring replies with the layers of a config."""

import json
from contextlib import closing

from grpo_lab.evaluation.scoring import score_file
from grpo_lab.rollouts.task import Task


def scores_for(config, rows, tmp_path):
    file = tmp_path / "lines.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with closing(Task(config)) as task:
        return [line["layers"] for line in score_file(task, file)]
