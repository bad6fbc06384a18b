"""RookWorld, with a real Stockfish."""

import json
import re
import subprocess
import sys
from contextlib import closing
from random import Random

import chess
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import config_from_keys
from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.rookworld import records
from grpo_lab.envs.rookworld.environment import RookWorld
from grpo_lab.envs.rookworld.positions import played, read_positions, split_of
from grpo_lab.envs.rookworld.stockfish import Stockfish, mirrored
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.rollouts.collector import Response, collect
from grpo_lab.runs.curves import charts_of
from tests.support.paths import SHARED_DATA
from tests.support.runs import wait_until
from tests.support.tiny import save_model, task_of, tiny_config, train_here

PUBLISHED = SHARED_DATA / "rookworld-records.txt"
pytestmark = pytest.mark.usefixtures("stockfish")


@pytest.fixture(scope="module")
def env():
    with closing(RookWorld(RookWorld.Options(name="rookworld", depth=6))) as env:
        yield env


def scores(env, prompt, reply):
    return env.episode_from_row({"prompt": prompt}).step(Reply(reply)).layers


def stockfishes():
    children = psutil.Process().children(recursive=True)
    return {each for each in children if each.status() != psutil.STATUS_ZOMBIE and each.name() == "stockfish"}


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published records are not beside the project")
def test_published_records_are_well_formed_and_ours_are_laid_out_the_same(env):
    for record in PUBLISHED.read_text().splitlines():
        prompt = record.partition("M:")[0].rstrip()
        reply = record.removeprefix(prompt)
        assert scores(env, prompt, reply)["format_valid"] == 1
        assert records.write_analysis(prompt[3:], records.read_analysis(reply)) == reply


def test_generated_records_have_their_columns_and_earn_full_marks(env):
    for seed in range(12):
        episode = env.reset(seed)
        record = episode.observe() + env.demonstration(episode)
        assert episode.picture(reveal=False) != episode.picture(reveal=True)
        layers = episode.step(Reply(env.demonstration(episode))).layers
        assert {*layers.values()} == {1, None} and (layers["next_state"] is None) == (episode.task == "policy")
        if episode.task == "policy":
            assert [record.index(mark) for mark in ("M: ", "E: ", "B: ")] == [92, 125, 168]
        else:
            _, move, history, *_ = record.split("+")
            assert history.split()[-1] == move and len(history.split()) <= 10


def test_a_position_and_its_mirror_image_score_the_same(env):
    for episode in [each for each in map(env.reset, range(16)) if each.task == "policy"]:
        reply = env.scripted_policies()["heuristic"](episode, Random(0))
        flipped = re.sub(r"[a-h][1-8][a-h][1-8]", lambda move: mirrored(move[0]), reply)
        assert scores(env, episode.observe(), reply) == scores(env, f"P: {episode.board.mirror().fen()}", flipped)


def test_blacks_best_move_is_the_best_for_black(env):
    prompt = "P: r5k1/5ppp/8/8/8/8/5PPP/6K1 b - - 0 1"
    assert records.read_analysis(env.demonstration(env.episode_from_row({"prompt": prompt}))).evals[0] == 999.99
    best = [scores(env, prompt, f"M: a8a1 E: 999.99 B: {move}")["best_move"] for move in ("a8a1", "g8h8", "a8b7")]
    assert best[0] == 1 > best[1] > 0 > best[2] == -1
    layers = scores(env, prompt, "M: a8a1 a8a1 a8b7 h7h1 E: -50 -50 0 0 B: a8a1")
    assert (layers["candidates"], layers["evals"]) == pytest.approx((1 / 5 - 2 / 3, -0.1))
    for illegal in ("a8b7", "a8b7 a8b7 a8b7", "a8b7 h7h1"):
        reply = f"M: {illegal} E: {' '.join('0' for _ in illegal.split())} B: a8a1"
        layers = scores(env, prompt, reply)
        assert (layers["format_valid"], layers["candidates"]) == (1, -1)


@pytest.mark.parametrize(
    ("fen", "move", "reply"),
    [
        ("6k1/5ppp/8/8/8/8/8/R3K3 w Q - 0 1", "a1a8", "R5k1/5ppp/8/8/8/8/8/4K3 b - - 1 1+1.0+1+0"),
        ("7k/8/5QK1/8/8/8/8/8 b - - 0 1", "h8g8", "6k1/8/5QK1/8/8/8/8/8 w - - 1 2+0.001+0+0"),
        ("7k/8/6K1/8/8/8/5Q2/8 w - - 0 1", "f2f7", "7k/5Q2/6K1/8/8/8/8/8 b - - 1 1+0.5+1+0"),
        ("8/P6k/8/8/8/8/7p/K7 w - - 3 9", "a7a8n", "N7/7k/8/8/8/8/7p/K7 b - - 0 9+0.001+0+0"),
        ("r3k2r/8/8/8/8/8/8/R3K2R b KQkq - 0 1", "e8c8", "2kr3r/8/8/8/8/8/8/R3K2R w KQ - 1 2+0.001+0+0"),
        ("4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 2", "e5d6", "4k3/8/3P4/8/8/8/8/4K3 b - - 0 2+0.001+0+0"),
        ("4k3/8/8/3pP3/8/8/8/4K3 w - - 0 2", "e5d6", "4k3/8/8/3pP3/8/8/8/4K3 w - - 0 2+-1.0+0+1"),
    ],
    ids=["mate", "a move", "stalemate", "promotion", "castling", "en passant", "illegal"],
)
def test_the_simulator_task(fen, move, reply, env):
    prompt = f"A: {fen}+{move}+{move}+"
    assert env.demonstration(env.episode_from_row({"prompt": prompt})) == reply
    assert [scores(env, prompt, reply)[name] for name in ("next_state", "outcome", "best_move")] == [1, 1, None]
    assert scores(env, prompt, reply.replace(" - ", " a3 ", 1).replace("+0+", "+1+"))["next_state"] == 0


@given(st.text("MEB: +-.019aehqk/wn\n", max_size=60), st.integers(0, 9))
def test_any_reply_gets_bounded_scores(env, text, seed):
    assert all(-1 <= (score or 0) <= 1 for score in env.reset(seed).step(Reply(text)).layers.values())


def test_policies_rank_as_they_should_and_no_exploit_pays():
    config = config_from_keys({"model": "unused", "env.name": "rookworld", "env.depth": 6, "eval.episodes": 60})
    with closing(task_of(config)) as task:
        trials = HeldOut(task, config.eval).baselines()
    means = {name: trial.score.mean for name, trial in trials.items()}
    assert means.pop("oracle") > means.pop("heuristic") > max(means.values()) and len(means) == 5
    assert [trials["oracle"].figures[f"best_move_rate/{colour}"] for colour in ("white", "black")] == [1, 1]


def test_a_group_is_analysed_once_while_it_samples_by_a_stockfish_that_comes_back(monkeypatch):
    searched, real, before = [], Stockfish._search, stockfishes()
    monkeypatch.setattr(Stockfish, "_search", lambda *given: (real(*given), searched.append(given[2]))[0])

    def slow_model(requests):
        wait_until(lambda: len(searched) == len(wanted))
        return [Response(Reply("M: a1a2 E: 0 B: a1a2"))] * len(requests)

    with closing(task_of(tiny_config("unused", env__name="rookworld", env__policy_share=1, env__depth=4))) as task:
        for wanted in (range(3), range(6)):
            collect(task, [Problem(seed) for seed in wanted], slow_model, seed=0, samples=8)
            assert len(searched) == len(set(searched)) == len(wanted)
            if len(wanted) == 3:
                for process in stockfishes() - before:
                    process.kill()
        assert stockfishes() - before
    wait_until(lambda: not stockfishes() - before)


def test_no_stockfish_outlives_a_killed_process():
    script = "import chess, grpo_lab.envs.rookworld.stockfish as s; s.Stockfish(2).analyse(chess.Board()); input('\\n')"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (stockfish,) = psutil.Process(owner.pid).children()
        owner.kill()
    wait_until(lambda: not stockfish.is_running() or stockfish.status() == psutil.STATUS_ZOMBIE)


def test_without_stockfish_a_run_is_refused_and_other_tasks_never_import_chess(model, store, monkeypatch):
    monkeypatch.setenv("STOCKFISH_PATH", "/nowhere")
    with pytest.raises(InputError, match="apt install stockfish"):
        store.create(tiny_config(model, env__name="rookworld"))
    subprocess.run(
        [sys.executable, "-c", "import sys, grpo_lab_ui.cli.commands; sys.exit('chess' in sys.modules)"], check=True
    )


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_every_split_has_the_same_depths(split):
    rng = Random(0)
    assert {chess.Board(played(rng, split, most_plies=7).fen).ply() for _ in range(60)} == {4, 5, 6, 7}


def test_positions_from_files_and_seeds_keep_to_their_split(env, tmp_path):
    boards = {split: [env.reset(env.problem(split, n).seed).board for n in range(8)] for split in ("train", "test")}
    assert all(split_of(board) == split_of(board.mirror()) == split for split in boards for board in boards[split])
    lines = [
        "FEN",
        "",
        *(board.fen() for board in boards["train"]),
        *(f"{each.epd()} bm x;" for each in boards["test"]),
    ]
    (tmp_path / "mine.fen").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert [len(each) for each in read_positions(tmp_path / "mine.fen").values()] == [8, 0, 8]
    (tmp_path / "mate.pgn").write_text('[Event "?"]\n\n1. f3 e5 2. g4 Qh4# 0-1\n\n[Event "?"]\n\n1. f3 d5 *')
    assert sum(map(len, read_positions(tmp_path / "mate.pgn").values())) == 4
    for name, text, message in (
        ("a.fen", "8/8/8/8/8/8/8/8 w - - 0 1", "line 1"),
        ("a.pgn", "1. e4 e5 2. Ke3 *", "game 1"),
    ):
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match=message):
            read_positions(tmp_path / name)


def test_a_base_model_trains_all_its_weights_on_both_tasks(tmp_path, store, cli):
    name = save_model(tmp_path / "base", "gpt2")
    (tmp_path / "base" / "chat_template.jinja").unlink()
    settings = {"env__depth": 2, "env__policy_share": 0.5, "warm_start__steps": 2, "lora__all_weights": True}
    run = train_here(store, tiny_config(name, env__name="rookworld", eval__episodes=4, **settings))
    assert run.status().state == "finished", run.status()
    curves = {chart.title: [curve.name for curve in chart.curves] for chart in charts_of(run)}
    assert curves["Reward by task"] == ["policy", "simulator"]
    row = {"prompt": f"P: {chess.STARTING_FEN}", "completion": "M: e2e4 E: 0.3 B: e2e5"}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    assert json.loads(cli("score", run.folder / "config.toml", tmp_path / "in.jsonl"))["layers"]["best_move"] == -1
