"""Twenty browsers' worth of requests to the real server, while it trains."""

from concurrent.futures import ThreadPoolExecutor
from html import escape
from threading import Barrier

import pytest

from tests.support.browser import serving
from tests.support.page_client import PageClient
from tests.support.runs import wait_until
from tests.support.tiny import tiny_config

CLIENTS, TURNS = 20, 2


@pytest.mark.slow
def test_twenty_clients_poll_and_chat_during_a_run_with_no_error_and_no_crossed_reply(run, model, store):
    live = store.create(tiny_config(model, train__max_steps=100_000, train__save_steps=5))

    def message(number, turn):
        return f"Client <{number}>, turn {turn}"

    def converse(number, barrier):
        """The seed and the conversation so far decide a reply. Each pane has a model of its own."""
        client = PageClient(url)
        for turn in range(TURNS):
            barrier.wait()
            assert "running" in client.fire("Monitor refresh", "change", {"Run": live.id})["status"]
            shown = client.chat(run.id, message(number, turn), {"Random seed": number, "Temperature": 2})
            assert shown["chat-problem"] == ""
        return shown["chat-left"], shown["chat-right"]

    with serving() as (url, *_), ThreadPoolExecutor(CLIENTS) as pool:
        wait_until(live.metrics, 300)
        steps_before, barrier = live.steps_done(), Barrier(CLIENTS, timeout=300)
        together = list(pool.map(converse, range(CLIENTS), [barrier] * CLIENTS))
        alone = [converse(number, Barrier(1)) for number in range(CLIENTS)]
        assert live.status().state == "running" and live.steps_done() > steps_before

    assert together == alone
    for number, panes in enumerate(together):
        for pane in panes:
            assert pane.count("Client &lt;") == TURNS and all(escape(message(number, n)) in pane for n in range(TURNS))
    last_replies = {left.rpartition('class="text"')[2] for left, _ in together}
    assert len(last_replies) == CLIENTS  # otherwise a crossing could go unseen
