"""Kill -9 at seeded random moments. `KILLS=50 pytest -s tests/integration/test_kills.py` is the full trial."""

import json
import os
import sys
from collections import Counter
from itertools import count, cycle, islice

import pytest
from safetensors.torch import load_file

from grpo_lab.core.seeds import seeded
from grpo_lab.evaluation.stored import stored_evaluation
from tests.support.runs import assert_same_run, wait_until
from tests.support.tiny import tiny_config

if sys.platform == "win32":
    pytest.skip("These fork.", allow_module_level=True)

from tests.support.killing import Kill, is_gone, read_moments, run_app

KILLS = int(os.environ.get("KILLS", 5))
KILLS_A_RUN = 5
ACTIVITIES = ("saving", "pruning", "grpo", "warm_start", "evaluating", "keeping the adapter", "validation", "loading")
VICTIMS = [("worker",), ("app", "worker")] * 2 + [("app",)]
LONGEST_DELAY = 0.03  # about a step
REWARD_WITH_A_HELPER = """
import subprocess, sys
helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(900)"])
def length(completions, **_):
    return [len(text) / 20 for text in completions]
"""


def planned_kills(moments, activities, rng):
    """Each activity in turn, at a random one of its moments. A write is hit on the spot, and computing a bit later."""
    kills = []
    for activity, victims in zip(activities, rng.sample(VICTIMS, len(activities)), strict=True):
        delay = rng.uniform(0, LONGEST_DELAY) if activity in ("grpo", "warm_start", "evaluating", "loading") else 0
        kills.append(Kill(rng.choice([each for each in moments if each.activity == activity]), delay, victims))
    return sorted(kills)


def evaluated(run):
    return stored_evaluation(run).model_dump(exclude={"trial_files"})  # their names depend on the run's id


def contents(run):
    """Less what an evaluation or a status left half written, which is small and may be another process's."""
    names = (path.relative_to(run.folder).as_posix() for path in run.folder.rglob("*"))
    return sorted(name for name in names if not name.startswith(("evaluations/", ".status.json.")))


@pytest.mark.slow
def test_kills_at_random_moments_lose_and_corrupt_nothing(rhythm_model, store, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD_WITH_A_HELPER)
    config = tiny_config(
        rhythm_model,
        **{f"rewards.{tmp_path / 'mine.py'}:length": 0.1, "rewards.env_reward": 1.0},
        warm_start__steps=6,
        train__max_steps=9,
        train__save_steps=2,
        train__save_total_limit=2,
        train__eval_steps=3,
        eval__episodes=4,
    )
    notes = (tmp_path / f"notes-{number}" for number in count())
    straight, rng, activities, landed = store.create(config), seeded("kills"), cycle(ACTIVITIES), Counter()
    run_app(straight, traced := next(notes))
    assert straight.status().state == "finished", straight.log_ending()
    moments = read_moments(traced)

    while landed.total() < KILLS:
        run = store.create(config)
        for kill in planned_kills(moments, list(islice(activities, min(KILLS_A_RUN, KILLS - landed.total()))), rng):
            run_app(run, seen := next(notes), kill)
            if not (seen / "scene").exists():
                break  # a resume had less left to do, and finished first
            scene = json.loads((seen / "scene").read_text() or "{}")
            wait_until(lambda scene=scene: all(map(is_gone, scene.get("family", []))))
            status = run.status()
            if status.state == "finished":
                break
            landed[scene["activity"], "+".join(kill.victims)] += 1
            assert status.state == "interrupted" and "Resume" in status.failure.remedy, (kill, run.log_ending())
            assert run.saved_step() >= max(scene["saved"], run.steps_done() - config.train.save_steps), kill
            if "worker" not in kill.victims:
                assert run.saved_step() == run.steps_done(), kill
            for checkpoint in run.checkpoints().values():
                assert load_file(checkpoint / "adapter_model.safetensors")
            run.resume()
        run_app(run, next(notes))
        assert run.status().state == "finished", run.log_ending()
        assert_same_run(straight, run)
        assert evaluated(run) == evaluated(straight)
        assert contents(run) == contents(straight)
    print(*(f"{times} × {victims}, in {activity}" for (activity, victims), times in sorted(landed.items())), sep="\n")
