"""People's own functions with TRL's reward signature."""

import os
from textwrap import dedent

import psutil
import pytest

from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.engine_thread import EngineThread
from grpo_lab.runs.rollout_log import step_rollouts
from tests.support.layers import scores_for
from tests.support.runs import wait_until
from tests.support.tiny import dataset_config, tiny_config, train_here, write_questions

ROWS = [{"question": "Why?", "answer": "7", "level": 3, "completion": text} for text in ("7", "eight", "")]


@pytest.fixture
def with_function(model, tmp_path):
    def config_for(source, others=(), **changes):
        (tmp_path / "mine.py").write_text(dedent(source))
        layers = {f"{tmp_path / 'mine.py'}:mine": 1.0, **dict(others)}
        return dataset_config(model, write_questions(tmp_path / "data.csv"), layers, **changes)

    return config_for


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def mine(completions, **kwargs): return [len(each) for each in completions]", [1, 5, 0]),
        (
            "def mine(completions, answer): return [c[0]['content'] == a for c, a in zip(completions, answer)]",
            [1, 0, 0],
        ),
        (
            "def mine(prompts, completions, level, **_): return [len(prompts[0][-1]['content']) * n for n in level]",
            [12] * 3,
        ),
        (
            "def mine(completions, **_): return [float(each[:1] == 'e' == each[0]) if each else None for each in completions]",
            [0, 1, None],
        ),
        ("import asyncio\nasync def mine(completions, **_):\n    await asyncio.sleep(0)\n    return [1] * 3", [1] * 3),
        (
            "import numpy\ndef mine(completions, **_):\n    print('noise ' * 100_000)\n    return numpy.arange(3)",
            [0, 1, 2],
        ),
        (
            "def mine(completion_ids, trainer_state, log_metric, **_): return [len(completion_ids[0]) + trainer_state.global_step] * 3",
            [2] * 3,
        ),
        (f"import os\ndef mine(completions, **_): return [os.getpid() != {os.getpid()}] * 3", [1] * 3),
    ],
    ids=["text", "chat, no kwargs", "columns", "null", "async", "numpy and prints", "ids and state", "another process"],
)
def test_a_trl_reward_function_works_unchanged(source, expected, with_function, tmp_path):
    assert [each["mine"] for each in scores_for(with_function(source), ROWS, tmp_path)] == expected


def test_a_chat_task_gives_functions_messages_beside_the_environments_own_layers(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def mine(completions, **_): return [each == [{'role': 'assistant', 'content': '555 work'}] for each in completions]"
    )
    config = tiny_config(model, **{f"rewards.{tmp_path / 'mine.py'}:mine": 1.0, "rewards.repetition": 0.1})
    (layers,) = scores_for(config, [{"seed": 0, "completion": "555 work"}], tmp_path)
    assert (layers["mine"], layers["repetition"], layers["format_valid"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[int(each) for each in completions]", r"ValueError: .* \(mine.py, line 1\), on sample 2 of 3: 'eight'"),
        ("[1, float('nan'), 1]", "returned nan, .* on sample 2 of 3: 'eight'"),
        ("[1, 1, '1']", "returned '1', .* on sample 3 of 3"),
        ("[1, 1]", "returned 2 scores for 3 completions"),
        ("1.0", "returned 1.0 for 3 completions"),
        ("__import__('os')._exit(3)", r"ended its process \(exit code 3\)"),
        ("__import__('sys').exit()", "ended its process"),
        ("[0 for _ in iter(int, 1) if False]", "timed out after 1 s"),
    ],
)
def test_a_broken_function_is_an_error_that_names_the_layer_and_the_sample(body, message, with_function, tmp_path):
    config = with_function(f"def mine(completions, **_): return {body}", layers__timeout=1)
    before = psutil.Process().children()
    with pytest.raises(InputError, match=f"Layer mine .*{message}"):
        scores_for(config, ROWS, tmp_path)
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("source", "message"), [("def mine(:", "not valid Python"), ("def nine(completions): pass", "Did you mean nine?")]
)
def test_a_function_that_is_not_there_is_refused_without_running_its_file(source, message, with_function, tmp_path):
    with pytest.raises(ConfigError, match=message):
        validate_config(with_function(f"open({str(tmp_path / 'ran')!r}, 'w')\n{source}"))
    assert not (tmp_path / "ran").exists()


def test_a_missing_score_gives_no_advantage_and_is_counted_and_shown(with_function, store):
    constant = {"layers__regex__pattern": ".*", "layers__regex__whole_reply": False}
    run = train_here(
        store, with_function("def mine(completions, **_): return [1, None, 1, 1] * 2", {"regex": 1.0}, **constant)
    )
    assert {each["advantage"] for group in step_rollouts(run)["groups"] for each in group["rollouts"]} == {0}
    assert (run.metrics()[0]["rewards/mine/mean"], run.metrics()[0]["rewards/mine/missing"]) == (1, 2)
    assert "Replies with no score: mine" in [chart.title for chart in charts_of(run)]


FAILS_IN_STEP_THREE = """
    import os, pathlib
    def mine(completions, trainer_state, **_):
        if trainer_state.global_step == 2:
            pathlib.Path({marker!r}).write_text(str(os.getpid()))
            {trouble}
        return [len(each) for each in completions]
"""


def test_a_failing_function_keeps_the_steps_before_it(with_function, store, tmp_path):
    run = train_here(store, with_function(FAILS_IN_STEP_THREE.format(marker=str(tmp_path / "pid"), trouble="1 / 0")))
    assert "Layer mine failed: ZeroDivisionError" in run.status().failure.cause and list(run.checkpoints()) == [2]


@pytest.mark.slow
def test_stop_works_while_a_function_loops_for_ever(with_function, store, tmp_path):
    marker = tmp_path / "pid"
    source = FAILS_IN_STEP_THREE.format(marker=str(marker), trouble="while True: pass")
    run = store.create(with_function(source, layers__timeout=3600))
    engine = EngineThread(store, until=[run])
    engine.start()
    wait_until(lambda: marker.exists() and marker.read_text())
    run.stop()
    wait_until(lambda: not engine.is_alive())
    assert (run.status().state, list(run.checkpoints())) == ("stopped", [2])
    assert not psutil.pid_exists(int(marker.read_text()))
