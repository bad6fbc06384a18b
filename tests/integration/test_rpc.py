"""Calls to a real child process, and what crosses between the two."""

import importlib
import os
import random
from contextlib import closing

import pytest

from grpo_lab.core.errors import ConfigError, DiskFull, InputError, WorkError
from grpo_lab.process import rpc
from grpo_lab.process.sandbox import Sandbox
from grpo_lab.rewards.sample import UnusableAnswer
from tests.support.paths import ROOT

OUR_ERRORS = [
    InputError("bad"),
    ConfigError({"env.path": "is missing", "train.beta": "is negative"}),
    DiskFull("no room"),
    UnusableAnswer("seven-ish", "is not a number"),  # its constructor takes more than its message
]


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    with closing(rpc.Client("tests.support.rpc_child")) as client:
        yield client


def result_of(call):
    assert list(call.items(timeout=120)) == []
    return call.result


def test_calls_side_by_side_each_get_their_own_items_and_result(client):
    rng = random.Random(0)
    sent = [[rng.randbytes(rng.choice([0, 9, 70_000, 2**20 + 1])) for _ in range(4)] for _ in range(8)]
    calls = [client.call("echo", items, number) for number, items in enumerate(sent)]
    for number in reversed(range(8)):
        assert list(calls[number].items(timeout=120)) == sent[number]
        assert calls[number].result == number


def test_our_errors_keep_their_types_and_others_are_converted(client):
    for error in OUR_ERRORS:
        with pytest.raises(type(error)) as caught:
            result_of(client.call("fail", error))
        assert (caught.type, str(caught.value), vars(caught.value)) == (type(error), str(error), vars(error))
    with pytest.raises(WorkError, match="not ours: KeyError"):
        result_of(client.call("fail", KeyError("x")))


@pytest.mark.parametrize("is_read", [False, True])
def test_a_call_that_is_dropped_is_cancelled(client, is_read):
    items = client.call("count_for_ever").items(timeout=120)
    if is_read:
        assert next(items) == 0
    del items
    assert result_of(client.call("wait_for_a_cancellation"))


def test_a_death_ends_every_call_and_those_that_come_later(client):
    waiting = client.call("wait_for_a_cancellation")
    with pytest.raises(rpc.ProcessEnded):
        result_of(client.call("die"))
    for call in (waiting, client.call("echo", [], 1)):
        with pytest.raises(rpc.ProcessEnded):
            result_of(call)
    assert not client.running and client.process.wait() == 3


def test_a_busy_child_exits_when_its_parents_pipe_closes(client):
    items = client.call("count_for_ever").items(timeout=120)
    next(items)
    client._outbox.put(None)  # its writer then closes the pipe
    assert client.process.wait(120) == 0


def test_a_sandbox_names_itself_in_an_error_and_keeps_its_type(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from grpo_lab.core.errors import InputError\n"
        "class Mine(InputError): ...\n"
        "def fail(error=None): raise error or Mine('my own')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with closing(Sandbox("It", importlib.import_module, "mine")) as sandbox:
        with pytest.raises(ConfigError) as caught:
            sandbox.call("fail", ConfigError({"env.path": "is missing"}), seconds=60)
        assert caught.value.problems == {"env.path": "is missing"}
        with pytest.raises(DiskFull, match=r"^It failed: no room$"):
            sandbox.call("fail", DiskFull("no room"), seconds=60)
        with pytest.raises(InputError, match=r"^It failed: my own$"):
            sandbox.call("fail", seconds=60)
