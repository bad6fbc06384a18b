"""The real inference process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.core.messages import Reply
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import ChatRequest, PlayRequest, Scripted
from grpo_lab.models.adapters import save_adapter
from grpo_lab.models.loading import load_base
from grpo_lab.runs.choices import choose
from grpo_lab.runs.store import RunStore
from tests.support.tiny import with_random_adapter

pytestmark = pytest.mark.slow

GREEDY = Decoding(20, temperature=0)


@pytest.fixture(scope="module")
def inference(tmp_path_factory):
    inference = Inference(RunStore(tmp_path_factory.mktemp("inference")))
    yield inference
    inference.close()


def ask(inference, choice, text, decoding=GREEDY, seed=0):
    return list(inference.stream(ChatRequest(choice, [{"role": "user", "content": text}], decoding, seed)))[-1].text


def test_first_messages_sent_at_once_each_get_the_true_base_reply(inference, finished_run, rhythm_model, tmp_path):
    # A run's adapter may well leave a greedy reply unchanged, and then a mix-up would not show.
    save_adapter(with_random_adapter(load_base(rhythm_model, "cpu"), scale=0.3).model, tmp_path)
    base_choice = choose(finished_run, "base")
    texts = ["Plan one week.", "Who are you?"]
    jobs = [(base_choice._replace(adapter=adapter), text) for text in texts for adapter in (None, str(tmp_path))]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda job: ask(inference, *job), jobs))
    base, tokenizer = AutoModelForCausalLM.from_pretrained(rhythm_model), AutoTokenizer.from_pretrained(rhythm_model)
    for text, from_base, from_trained in zip(texts, replies[::2], replies[1::2], strict=True):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        expected = base.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
        assert from_base == tokenizer.decode(expected, skip_special_tokens=True) != from_trained


def test_the_seed_alone_decides_a_sampled_reply(inference, finished_run):
    first, again, *others = (
        ask(inference, choose(finished_run, "base"), "Hi", Decoding(20), seed) for seed in (1, 1, 2, 3)
    )
    assert first == again and len({first, *others}) > 1


def test_the_baseline_says_which_model_it_is(finished_run):
    assert "no adapter" in choose(finished_run, "base").label
    assert "after 10 warm-start steps" in choose(finished_run, "start").label
    assert "step 2 " in choose(finished_run, "step 2").label and "step 4 " in choose(finished_run, "trained").label


def test_every_kind_of_player_meets_the_same_episode(inference, finished_run):
    def play(player, steps):
        return list(inference.stream(PlayRequest(finished_run.config, 3, (), player, steps)))

    games = [
        play(choose(finished_run, "trained"), 2),
        play(Scripted("constant"), None),
        play(Reply("375 sleep"), 1),
    ]
    assert [len(game) for game in games] == [3, 29, 2]
    assert games[0][0] == games[1][0] == games[2][0]
    assert games[1][-1].prompt is None and games[2][-1].turn[1].action == "375 sleep"


def test_an_error_or_a_death_costs_one_request(inference, finished_run):
    with pytest.raises(InputError, match="context of 1024"):
        ask(inference, choose(finished_run, "base"), "word " * 2000)
    stream = inference.stream(PlayRequest(finished_run.config, 0, (), choose(finished_run, "base"), None))
    inference._client.process.kill()
    with pytest.raises(WorkError, match="process ended"):
        list(stream)
    inference._client.process.wait()
    assert len(list(inference.stream(PlayRequest(finished_run.config, 0, (), Scripted("oracle"), 1)))) == 2


def test_streams_that_nobody_reads_yet_do_not_hold_up_the_others(inference, finished_run):
    # More than are answered at once, each with more to say than a pipe holds.
    request = PlayRequest(finished_run.config, 0, (), Reply("375 sleep" + " " * 50_000), None)
    streams = [inference.stream(request) for _ in range(6)]
    with ThreadPoolExecutor(1) as pool:
        try:
            assert len(pool.submit(list, streams.pop()).result(timeout=120)) == 29
        finally:
            assert [len(list(stream)) for stream in streams] == [29] * 5
