"""An environment from one Python file, and OpenEnv ones from real servers and from a folder."""

import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
from scipy.stats import ttest_ind

from engine.envs.contract import Problem, Reply, prompt_text
from engine.envs.hosted.openenv_sessions import headers_for
from engine.errors import ConfigError, InputError
from engine.evaluation.statistics import unpaired_interval
from engine.evaluation.stored import stored_evaluation
from engine.inference.handlers import handle
from engine.inference.messages import PlayRequest, Scripted
from engine.rollouts.collector import collect
from engine.rollouts.scripted import fixed_actor, scripted_actor
from engine.runs.rollout_log import step_rollouts
from engine.task import Task
from tests.browser import free_port
from tests.test_runs import wait_until
from tests.tiny import task_of, tiny_config, train_here

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "guess.py"
GAMES = Path(__file__).parent / "openenv_games"


def test_the_documented_example_trains_evaluates_and_plays(model, store):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    changes = {"warm_start__steps": 2, "eval__episodes": 20, "rewards__form": 0.5}
    run = train_here(store, tiny_config(model, env__name="python", env__path=str(EXAMPLE), **changes))
    assert run.status().state == "finished" and run.config.weights == {"found": 1.0, "form": 0.5}
    assert max(len(each["replies"]) for each in step_rollouts(run)["groups"][0]["rollouts"]) == 3
    evaluation = stored_evaluation(run)
    assert (
        evaluation.settings.mode == "episodes"
        and evaluation.policies["heuristic"].mean > evaluation.policies["random"].mean
    )
    scenes = []
    handle(PlayRequest(run.config, 0, (Reply("nine"),), Scripted("heuristic"), None), False, scenes.append)
    assert "not a number" in scenes[0].prompt and scenes[1].turn[0].text == "4" and scenes[-1].prompt is None


@pytest.mark.parametrize(
    ("right", "wrong", "advice"),
    [
        ("Random(seed)", "Random()", r"random\.Random\(seed\)"),
        (" or self.tries == 3", "", "set done at a limit"),
        ('"form": 0.0', '"style": 0.0', "Add 'style' to its layers"),
        (
            'int(text) if re.fullmatch("[1-8]", text) else None',
            "int(text)",
            r"ValueError.*guess\.py, line \d+.*low score",
        ),
        ("float(guess == self.secret)", 'float("nan")', "Layer found gave nan"),
        ("return list(self.messages)", "return None", r"observe\(\) must return"),
        (
            "    def reset(",
            "    def problem(self, *_):\n        return type('P', (), {'seed': 1})\n\n    def reset(",
            "seeds apart",
        ),
        ("def reset(", "def start(", "abstract method.* reset"),
        ("import re\n", "import missing_module\n", r"No module named 'missing_module' \(guess\.py, line 3\)"),
        ("self.tries += 1", "while True: pass", "timed out"),
    ],
)
def test_a_conformance_failure_says_what_to_fix(right, wrong, advice, model, tmp_path):
    assert right in EXAMPLE.read_text()
    (tmp_path / "guess.py").write_text(EXAMPLE.read_text().replace(right, wrong))
    with pytest.raises(InputError, match=advice):
        task_of(tiny_config(model, env__name="python", env__path=str(tmp_path / "guess.py"), env__timeout=0.3))


def test_a_weight_for_a_layer_that_the_file_lacks_is_refused(model, store):
    with pytest.raises(ConfigError, match="Did you mean found"):
        store.create(tiny_config(model, env__name="python", env__path=str(EXAMPLE), rewards__fond=1))


@pytest.fixture(scope="module")
def url():
    port = free_port()

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "-B", GAMES / "serve.py", str(port)]) as server:
        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def openenv_config(model, **changes):
    return tiny_config(model, env__name="openenv", env__max_turns=3, train__max_steps=1, **changes)


def follow_the_sign(episode, rng):
    return '```json\n{"door": "%s"}\n```' % ("left" if '"left"' in episode.observe()[-1]["content"] else "right")


def test_a_server_with_one_connection_and_a_folder_give_the_same_episodes_as_a_roomy_server(model, url, monkeypatch):
    monkeypatch.setenv("GRPO_LAB_OPENENV_TOKEN", "open-sesame")
    results = []
    for source, at_once in (
        ({"env__url": f"{url}/many"}, 3),
        ({"env__url": f"{url}/private"}, 1),
        ({"env__path": str(GAMES), "env__entry": "doors.py:Doors"}, None),
    ):
        config = openenv_config(model, env__instructions="Follow the sign.", env__layer_fields="style", **source)
        with closing(task_of(config)) as task:
            assert (task.env.max_live, task.env.repeatable) == (at_once, True)
            groups = collect(
                task, [Problem(1), Problem(2)], scripted_actor(follow_the_sign), seed=0, samples=2, horizon=None
            )
            results.append([rollout for group in groups for rollout in group.rollouts])
            (rejected,) = collect(task, [Problem(1)], fixed_actor(Reply('{"window": 1}')), seed=0, horizon=None)[
                0
            ].rollouts
            assert rejected.layers == {"reward": 0, "action_valid": -3, "style": 0}
    assert results[0] == results[1] == results[2]
    assert [rollout.layers for rollout in results[0]] == [{"reward": 2, "action_valid": 0, "style": 0.5}] * 4
    prompt = prompt_text(results[0][0].turns[1].prompt)
    assert "Follow the sign." in prompt and '"enum": ["left", "right"]' in prompt and "style" not in prompt


def test_a_server_that_ignores_seeds_is_caught_trained_on_and_compared_unpaired(model, url, store):
    run = train_here(
        store,
        openenv_config(
            model, env__url=f"{url}/seedless", eval__episodes=3, warm_start__steps=1, warm_start__batch_size=2
        ),
    )
    assert run.status().state == "finished" and "ignores seeds" in " ".join(run.status().notes)
    assert len(step_rollouts(run)["groups"][0]["rollouts"][0]["replies"]) == 3
    evaluation = stored_evaluation(run)
    assert "unpaired" in evaluation.verdict() and "unpaired" in evaluation.method()
    assert evaluation.policies["random"].layers["action_valid"] == 0


def test_an_mcp_environments_tools_go_into_the_prompt(model, url):
    with closing(task_of(openenv_config(model, env__url=f"{url}/mcp"))) as task:
        calls = iter(
            [
                '<tool_call>{"name": "double", "arguments": {"number": 21}}</tool_call>',
                '{"name": "triple", "arguments": {}}',
                "?",
            ]
        )
        (rollout,) = collect(task, [Problem(0)], scripted_actor(lambda *_: next(calls)), seed=0, horizon=None)[
            0
        ].rollouts
    assert "Twice a number." in rollout.turns[0].prompt[0]["content"] and rollout.turns[1].prompt[-1]["content"] == "42"
    assert [turn.outcome.layers["action_valid"] for turn in rollout.turns] == [0, -1, -1]


def test_a_private_server_without_its_token_says_what_is_needed(model, url):
    with pytest.raises(InputError, match=r"401.*GRPO_LAB_OPENENV_TOKEN"):
        Task(openenv_config(model, env__url=f"{url}/private")).prepare()


def test_the_hub_token_is_for_spaces_alone(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    assert headers_for("https://me-game.hf.space") == {"Authorization": "Bearer hf_mine"}
    assert not any(map(headers_for, ["http://me-game.hf.space", "https://hf.space.example.com", "http://127.0.0.1:1"]))


def test_the_unpaired_interval_is_welchs():
    rng = Random(0)
    first, second = [rng.gauss(0, 1) for _ in range(9)], [rng.gauss(0, 5) for _ in range(9)]
    ours = unpaired_interval(first, second)
    assert (ours.low, ours.high) == pytest.approx(ttest_ind(first, second, equal_var=False).confidence_interval(0.95))
