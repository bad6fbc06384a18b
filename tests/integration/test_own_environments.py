"""An environment from one Python file, and OpenEnv ones from real servers and from a folder."""

import json
from contextlib import closing
from random import Random

import pytest
from scipy.stats import ttest_ind

from grpo_lab.config.loading import override
from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import ConfigError, InputError
from grpo_lab.core.messages import Reply, prompt_text
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.play import Control, Move
from grpo_lab.evaluation.statistics import unpaired_interval
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.inference.handlers import handle
from grpo_lab.inference.messages import PlayRequest, Scripted
from grpo_lab.rollouts.collector import collect, fixed_actor, scripted_actor
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.rollout_log import step_rollouts
from tests.support.openenv_server import games_server
from tests.support.paths import ROOT, SUPPORT
from tests.support.tiny import task_of, tiny_config, train_here

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "docs" / "examples" / "guess.py"
GAMES = SUPPORT / "openenv_games"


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
    with games_server() as address:
        yield address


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
    with closing(task_of(openenv_config(model, env__url=f"{url}/mcp", env__hold_out=False))) as task:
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


def openings(env, split):
    seen = []
    for index in range(env.train_size if split == "train" else env.held_out_size(split)):
        with closing(env.replay(env.problem(split, index))) as episode:
            seen.append(json.loads(episode.observe()[-1]["content"]))
    return [(each["sign"], each["ticket"]) for each in seen]


@pytest.fixture(params=["server", "folder"])
def source(request, url):
    if request.param == "server":
        return lambda name: {"env__url": f"{url}/{name.lower()}"}
    return lambda name: {"env__path": str(GAMES), "env__entry": f"signs.py:{name}"}


def test_an_openenv_environment_that_must_be_told_its_task_is_refused_until_it_is(model, source):
    with pytest.raises(InputError, match=r"same training problem.*env\.tasks"):
        task_of(openenv_config(model, **source("Listed")))
    told = {"env__tasks": 10, "env__task_argument": "room", "env__reset_arguments": '{"sign": "up"}'}
    with closing(task_of(openenv_config(model, **source("Listed"), **told))) as task:
        assert openings(task.env, "train") == [("up", room) for room in (0, 1, 3, 5, 6, 7, 8)]
        assert openings(task.env, "test") == [("up", 4), ("up", 9)] and openings(task.env, "validation") == [("up", 2)]


def test_the_splits_of_openenvs_task_api_are_followed(model, source):
    with closing(task_of(openenv_config(model, **source("Catalogued")))) as task:
        assert openings(task.env, "train") == [("train", index) for index in (0, 1, 3, 4, 5)]
        assert openings(task.env, "test") == [("test", index) for index in range(3)]


def test_a_reset_argument_that_a_folder_does_not_take_is_named(model):
    folder = {"env__path": str(GAMES), "env__entry": "signs.py:Listed"}
    with pytest.raises(InputError, match=r"takes no argument 'rooom'\. It takes: room, sign"):
        task_of(openenv_config(model, **folder, env__reset_arguments='{"rooom": 1}'))


def variant(model, tmp_path, *edits, **changes):
    text = EXAMPLE.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    (tmp_path / "guess.py").write_text(text)
    return tiny_config(model, env__name="python", env__path=str(tmp_path / "guess.py"), **changes)


SECRET = "self.secret = Random(seed).randint(1, 8)"
SHOWN = ('"content": RULES', '"content": f"{RULES} It is {self.secret}."')


@pytest.mark.parametrize(
    ("edits", "refusal"),
    [
        ([(SECRET, "self.secret = 3")], "same training problem"),
        ([(SECRET, "self.secret, self.seed, self.rng = 3, seed, Random(seed)")], "same training problem"),
        ([(SECRET, "self.secret, self.id = 3, Random().random()")], "same training problem"),
        ([(SECRET, "self.secret = min(seed, 99)"), SHOWN], "same test problem"),
        ([SHOWN], "20 of the first 20 test problems are training problems"),
        ([(SECRET, "self.secret = seed"), SHOWN], None),
        # No reply of the check's can tell these secrets apart.
        ([(SECRET, "self.secret = 100 + seed % 9"), ("def scripted_policies", "def unused")], None),
    ],
)
def test_problems_must_differ_and_held_out_ones_must_be_new(edits, refusal, model, tmp_path):
    with closing(Task(variant(model, tmp_path, *edits))) as task:
        if refusal:
            with pytest.raises(InputError, match=refusal):
                task.prepare()
        else:
            assert len(task.prepare().notes) == 1


def test_one_problem_can_be_trained_on_with_nothing_held_out_or_by_a_stored_run(model, store, tmp_path):
    config = variant(model, tmp_path, (SECRET, "self.secret = 3"), eval__episodes=4, train__max_steps=1)
    run = train_here(store, override(config, ["env.hold_out=false"]))
    assert run.status().state == "finished" and stored_evaluation(run) is None
    old = store.create(config)
    (old.folder / "run.json").write_text('{"format_version": 1}')
    with closing(task_of(store.get(old.id).config)) as task:
        assert task.env.held_out_size("test") is None


PREPARED = (
    "    def reset(",
    """    def prepare(self):
        self.log = open(self.options["log"], "a", buffering=1)
        self.log.write("prepared ")
        return ["Ready."]

    def close(self):
        self.log.write("closed\\n")

    def reset(""",
)


def test_prepare_comes_before_any_episode_and_close_after_the_last(model, tmp_path):
    log, needs_it = tmp_path / "log", ("return Game(seed)", "return self.log and Game(seed)")
    config = variant(model, tmp_path, PREPARED, needs_it, env__options=json.dumps({"log": str(log)}))
    validate_config(config)
    assert not log.exists()
    with closing(task_of(config)) as task:
        assert task.notes[0] == "Ready."
    with closing(Task(config)) as task:  # as for scoring, and then after a kill
        task.env.reset(0)
        task.env.sandbox.close()
        assert task.env.layers and task.env.reset(0)
    assert log.read_text() == "prepared closed\n" * 2


FOR_PLAY = """    def picture(self, reveal):
        return f"<p>{self.secret if reveal else '?'}</p>"

    def moves(self):
        return [Move("guess", "<number>", [Control("number", ["4"])])]

    def observe("""


def opening_scene(config):
    scenes = []
    handle(PlayRequest(config, 0, (), None, None), False, scenes.append)
    return scenes[0]


def test_a_plain_subclass_gives_play_a_picture_moves_and_a_hint(model, tmp_path):
    imports = ("import Environment,", "import Control, Move, Environment,")
    hint = ("    def reset(", "    reply_hint = 'A digit.'\n\n    def reset(")
    config = variant(model, tmp_path, imports, hint, ("    def observe(", FOR_PLAY))
    scene = opening_scene(config)
    assert scene.picture == "<p>?</p>" and scene.revealed_picture[3].isdigit()
    assert scene.moves == [Move("guess", "<number>", [Control("number", ["4"])])]
    with closing(task_of(config)) as task:
        assert task.env.reply_hint == "A digit."


def test_an_episode_may_keep_its_own_data_under_the_names_that_play_reads(model, tmp_path):
    scene = opening_scene(variant(model, tmp_path, (SECRET, f"{SECRET}; self.moves, self.picture = [], 'a.png'")))
    assert (scene.picture, scene.moves) == ("", ())


def test_a_close_that_hangs_is_ended(model, tmp_path, caplog):
    hangs = ("    def reset(", "    def close(self):\n        while True: pass\n\n    def reset(")
    task = Task(variant(model, tmp_path, hangs, env__timeout=1))
    task.close()
    assert not task.env.sandbox.running and "close() did not finish" in caplog.text


def test_an_answer_layer_needs_episodes_that_have_answers(model, store, tmp_path):
    options = {"rewards__exact_match": 1, "env__options": json.dumps({"log": str(tmp_path / "log")})}
    for config in (
        variant(model, tmp_path, **options),
        openenv_config(model, env__path=str(GAMES), rewards__exact_match=1),
    ):
        with pytest.raises(ConfigError, match=r"rewards\.exact_match: compares replies with an answer"):
            store.create(config)
    run = train_here(store, variant(model, tmp_path, PREPARED, **options))
    assert "compares replies with an answer" in run.status().failure.cause and not run.steps_done()
    store.create(variant(model, tmp_path, (SECRET, f"{SECRET}; self.answer = 0"), **options))


OWN_CLASSES = """
import dataclasses, enum, threading
from grpo_lab.envs.contract import Environment, Episode, Layer, Outcome

class Ending(enum.Enum):
    WON = "won"

class Word(str, enum.Enum):
    GO = "go"

@dataclasses.dataclass
class Point:
    x: int

class Bare:
    size = 5

class Result(Outcome):
    pass

def local_class():
    class Local:
        size = 7
    return Local

Local = local_class()

class Once(Episode):
    done = False

    def __init__(self, seed):
        self.seed, self.answer, self.choices = seed, {"to": [Ending.WON, 0]}, ["a", Word.GO]
        self.columns = {"at": Point(2)}

    def observe(self):
        return f"Problem {self.seed}"

    def step(self, reply):
        self.done, self.answer = True, False
        facts = {Ending.WON: Ending.WON, "point": Point(3), "bare": Bare(), "local": Local()}
        return Result({"paid": 1.0}, Word.GO, {"lock": threading.Lock()} if reply.text == "lock" else facts)

class World(Environment):
    layers = {"paid": Layer(1.0, "Always.")}

    def reset(self, seed):
        return Once(seed)

    def figures(self, outcomes):
        facts = outcomes[0].facts
        assert facts[Ending.WON] is Ending.WON and facts["point"] == Point(3) and isinstance(facts["local"], Local)
        return {"sizes": facts["bare"].size + facts["local"].size}

    curves = figures
"""


def test_a_persons_own_classes_come_back_in_facts_and_leave_as_plain_values(model, tmp_path):
    (tmp_path / "own.py").write_text(OWN_CLASSES)
    with closing(task_of(tiny_config(model, env__name="python", env__path=str(tmp_path / "own.py")))) as task:
        episode = task.env.reset(0)
        assert (episode.answer, episode.choices, episode.columns) == ({"to": ["won", 0]}, ("a", "go"), {"at": {"x": 2}})
        outcome = episode.step(Reply("go"))
        assert outcome.action == "go" and episode.answer is False
        with pytest.raises(InputError, match=r"Outcome\.facts holds a value that cannot be copied"):
            task.env.reset(0).step(Reply("lock"))
        assert task.env.figures([outcome]) == task.env.curves([outcome]) == {"sizes": 12}


def test_the_unpaired_interval_is_welchs():
    rng = Random(0)
    first, second = [rng.gauss(0, 1) for _ in range(9)], [rng.gauss(0, 5) for _ in range(9)]
    ours = unpaired_interval(first, second)
    assert (ours.low, ours.high) == pytest.approx(ttest_ind(first, second, equal_var=False).confidence_interval(0.95))
