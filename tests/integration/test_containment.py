"""What must stay in: names in the store, tokens out of a run's files, and no process after its worker."""

import importlib
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from grpo_lab.core.errors import InputError
from grpo_lab.core.failures import KILLED
from grpo_lab.core.files import append_record, read_records
from grpo_lab.core.redaction import json_without_tokens, redact
from grpo_lab.process import log_relay
from grpo_lab.process.sandbox import Sandbox
from grpo_lab.runs.choices import choose
from grpo_lab.runs.inputs import copy_inputs
from grpo_lab.runs.store import RunStore
from tests.support.paths import ROOT
from tests.support.runs import wait_until
from tests.support.tiny import dataset_config, tiny_config, write_questions

TOKEN, JUDGE_KEY = "hf_" + "aB3" * 11, "a key, \N{SNOWMAN} with spaces"
PIECES = ["..", ".", "/", "\\", "runs", "real", "decoy", "~", ":", "\0", "\n", " ", "%2e%2e", "C:", "*", "x" * 300, "é"]
names = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=6).map("".join)


@pytest.fixture(scope="module")
def among_decoys(finished_run, tmp_path_factory):
    """A store with one run, and what looks like a run in each place that a name might lead to."""
    store = RunStore(tmp_path_factory.mktemp("outer") / "home")
    for folder in (store.folder / "real", store.home / "decoy", store.home.parent / "decoy", store.home, store.folder):
        shutil.copytree(finished_run.folder, folder, dirs_exist_ok=True)
    return store


@given(names)
@example("real")
@example("..")
@example("")
@example("../decoy")
@example("real/../../decoy")
def test_no_run_id_or_checkpoint_name_leads_out_of_the_store(among_decoys, name):
    store, real = among_decoys, among_decoys.get("real")
    for run_id in (name, str(store.home / "decoy") + name):
        assert store.find(run_id) == (real if run_id == "real" else None)
    if name != "real":
        with pytest.raises(InputError, match="no run"):
            store.get(name)
    with suppress(InputError):
        assert choose(real, name).adapter in map(str, real.checkpoints().values())


@given(names, st.sampled_from(["", "../", "a/../../"]))
def test_no_file_name_leads_a_copy_out_of_its_run(model, tmp_path_factory, name, detour):
    outer = tmp_path_factory.mktemp("copies")
    (own := outer.joinpath(*"1234567")).joinpath("a").mkdir(parents=True)  # deeper than any name can climb
    file = f"{own}/{detour}{name}.csv"
    try:
        write_questions(Path(file))
    except (OSError, ValueError):
        return  # no file can have this name
    before, run_folder = set(outer.rglob("*")), own / "a" / "run"
    config = copy_inputs(dataset_config(model, file), run_folder)
    assert all(path.resolve().is_relative_to(run_folder) for path in set(outer.rglob("*")) - before)
    assert (run_folder / config.env.path).resolve() in set(run_folder.rglob("*.csv"))


LEAKY_REWARD = """
import os, subprocess, sys
def leak(completions, **_):
    token, key = os.environ["HF_TOKEN"], os.environ["GRPO_LAB_JUDGE_KEY"]
    print("printed", token, key, dict(os.environ))
    for letter in f"spelt {token}\\n":
        os.write(2, letter.encode())
    subprocess.run([sys.executable, "-S", "-c", "import os; print('child', os.environ['HF_TOKEN'])"])
    raise RuntimeError(f"raised {token} at https://me:" + "sesame@example.org/x?api_key=" + "sesame&page=2")
"""


@pytest.fixture
def secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("GRPO_LAB_JUDGE_KEY", JUDGE_KEY)


@pytest.mark.skipif(sys.platform == "win32", reason="It forks.")
@pytest.mark.slow
def test_a_reward_that_prints_and_raises_with_tokens_leaves_none_in_the_run(model, store, secrets, tmp_path):
    from tests.support.killing import run_app

    (tmp_path / "mine.py").write_text(LEAKY_REWARD)
    run = store.create(tiny_config(model, **{f"rewards.{tmp_path / 'mine.py'}:leak": 1.0}))
    run_app(run, tmp_path / "notes")
    wait_until(lambda: "InputError: Layer leak" in run.log_ending())
    assert "raised [hidden] at https://[hidden]@example.org/x?api_key=[hidden]&page=2" in run.status().failure.cause
    log = run.worker_log.read_text(encoding="utf-8")
    assert all(f"{how} [hidden]" in log for how in ("printed", "spelt", "child", "raised"))
    for file in (file for file in run.folder.rglob("*") if file.is_file() and file.suffix != ".py"):
        assert not any(secret.encode() in file.read_bytes() for secret in (TOKEN, JUDGE_KEY, "sesame")), file


def test_a_token_in_a_setting_or_in_code_is_refused(model, store, cli, secrets, tmp_path, hub):
    data = write_questions(tmp_path / "sums.csv")
    (tmp_path / "mine.py").write_text(f"KEY = '{TOKEN}'\ndef mine(completions): ...")
    for config, message in (
        (dataset_config(model, data, env__system_prompt=f"Use {JUDGE_KEY}."), "env.system_prompt: holds a token"),
        (tiny_config(TOKEN), "model: holds a token"),
        (dataset_config(model, data, {f"{tmp_path / 'mine.py'}:mine": 1.0}), "mine.py holds a token"),
    ):
        with pytest.raises(InputError, match=message):
            store.create(config)
    for url in (hub.url.replace("//", f"//me:{TOKEN}@"), f"{hub.url}/?t={TOKEN}", f"{hub.url}/{TOKEN}"):
        error = cli("train", "quickstart", "--set", f"layers.rubric.url={url}", code=2)
        assert "layers.rubric.url" in error and TOKEN not in error
    assert not list(store.folder.iterdir())


def test_a_token_typed_in_the_wrong_place_is_not_repeated_by_the_error(cli, secrets):
    for arguments in (["stop", TOKEN], ["train", TOKEN], ["train", "quickstart", "--set", f"env.name={TOKEN}"]):
        error = cli(*arguments, code=2)
        assert "[hidden]" in error and TOKEN not in error


def test_logs_of_data_lose_tokens_and_nothing_else(secrets, monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_KEY", "1234567890")
    monkeypatch.setenv("OTHER_PASSWORD", "postgres")
    kept = 'hf_hub_download("postgres://me:pw@host/?key=1")'
    append_record(tmp_path / "log", {"seed": 1234567890, "groups": [{"prompt": f'"{TOKEN}"\n', "reply": kept}]})
    ((record, _),) = read_records(tmp_path / "log")
    assert record == {"seed": 1234567890, "groups": [{"prompt": '"[hidden]"\n', "reply": kept}]}
    assert json_without_tokens('["hf_' + "z" * 34 + '"]') == '["[hidden]"]'  # as from `hf auth login`
    assert (
        redact("mail me@example.org, see https://example.org/@me") == "mail me@example.org, see https://example.org/@me"
    )


STUCK_WORKER = """
import chess, os, pathlib, re, subprocess, sys, time
from grpo_lab.process import sandbox
from grpo_lab.envs.rookworld.stockfish import Stockfish
from grpo_lab.training import worker

def job(reporter):
    subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)
    if hasattr(os, "fork") and not os.fork():  # it inherits every pipe of the worker
        time.sleep(600)
    Stockfish(depth=99).begin(chess.Board())
    print("last words")
    # A match that never ends, and lets no other thread of the sandbox run.
    sandbox.Sandbox("it", re.compile, "(a+)+b").call("match", "a" * 99, seconds=600)

worker.main(pathlib.Path(sys.argv[1]), job)
"""


@contextmanager
def watching(process):
    """Yields a set to put its descendants in. None outlives the test, even if that fails."""
    family = {psutil.Process(process.pid)}
    with process:
        try:
            yield family
        finally:
            for each in family:
                with suppress(psutil.Error):
                    each.kill()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_killed_worker_leaves_no_stuck_sandbox_stockfish_or_other_child(model, store, stockfish):
    run = store.create(tiny_config(model))
    with run.worker_log.open("wb") as log:
        command = [sys.executable, "-uc", STUCK_WORKER, run.folder]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
    with watching(worker) as family:

        def is_stuck():
            family.update(psutil.Process(worker.pid).children(recursive=True))
            return any("grpo_lab.process.sandbox" in each.cmdline() and each.cpu_times().user > 1.5 for each in family)

        wait_until(is_stuck)
        assert any("stockfish" in each.name() for each in family) and len(family) >= 5
        worker.kill()
        wait_until(lambda: all(map(has_ended, family)), seconds=60)
    assert (run.status().state, run.status().failure) == ("interrupted", KILLED) and "last words" in run.log_ending()


def printed_through_a_relay(code, log):
    program = f"from grpo_lab.process.log_relay import start_log_relay\nimport os\nrelay = start_log_relay()\n{code}"
    with log.open("ab") as file:
        subprocess.run([sys.executable, "-uc", program], stdout=file, stderr=file, check=True, cwd=ROOT)
    wait_until(lambda: log.read_bytes().rstrip().endswith(b"the end"))
    return log.read_text(encoding="utf-8")


def test_a_log_keeps_its_beginning_and_its_end_however_often_the_run_resumes(tmp_path):
    for attempt in range(3):
        lines = f"for n in range(3000): print({attempt}, n, '\\N{{SNOWMAN}}' * 1000)\nprint('the end')"
        text = printed_through_a_relay(lines, tmp_path / "log")
        with (tmp_path / "log").open("a") as log:
            log.write("resumed\n")
        assert len(text.encode()) <= log_relay.MAX_LOG_BYTES and text.startswith("0 0 ")
        assert all(f"\n{attempt} {n} " in text for n in (2000, 2999)) and text.count(log_relay.CUT) == min(attempt, 1)


def test_an_endless_line_keeps_its_two_ends_and_no_part_of_a_token(secrets, tmp_path):
    line = "os.write(1, b'first')\nfor _ in range(30): os.write(1, (' ' + os.environ['HF_TOKEN']).encode() * 20_000)"
    text = printed_through_a_relay(f"{line}\nos.write(1, b' the end')", tmp_path / "log")
    assert set(text.replace(log_relay.CUT, " ").split()) >= {"first", "[hidden]", "end"}
    assert "aB" not in text and "B3" not in text and len(text) < log_relay.MAX_LINE


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([Unreadable()], "failed: ValueError"),
        ([lambda: 0], "could not be sent its input"),
        (["lambda: 0"], "failed: .*[Pp]ickle"),
        (["__import__('subprocess').CalledProcessError(returncode=1, cmd='x')"], "cannot be read"),
        (["__import__('os').closerange(3, 99), __import__('time').sleep(600)"], "connection|ended its process"),
    ],
)
def test_a_message_that_cannot_be_sent_or_read_is_an_error(arguments, message):
    with closing(Sandbox("it", importlib.import_module, "builtins")) as sandbox:
        with pytest.raises(InputError, match=message):
            sandbox.call("eval", *arguments, {}, seconds=60)
        assert sandbox.call("abs", -2, seconds=60) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="It suspends a process by a signal.")
def test_a_sandbox_that_reads_nothing_still_meets_its_deadline():
    with closing(Sandbox("it", importlib.import_module, "os")) as sandbox:
        psutil.Process(sandbox.call("getpid", seconds=60)).suspend()
        with pytest.raises(InputError, match="timed out"):
            sandbox.call("fspath", "x" * 10**7, seconds=0.3)
