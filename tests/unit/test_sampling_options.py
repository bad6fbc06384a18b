"""min_p, the repetition penalty and stop strings, in each sampler."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import ConfigError
from grpo_lab.models.loading import load_base
from grpo_lab.models.sampler import choose, sample
from grpo_lab.rollouts.vllm_sampler import VllmSampler
from grpo_lab.runs.rollout_log import step_rollouts
from tests.support.tiny import DEVICE, tiny_config, train_here

PROMPTS = [[0, 50, 60, 70, 50], [0, 90], [0, 90]]


@pytest.fixture(params=["fast", "plain"])
def policy(request, model):
    base = load_base(model, DEVICE, "fp32")
    return base if request.param == "fast" else replace(base, plain_reason="asked for")


def test_min_p_leaves_out_tokens_far_below_the_likeliest():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    uniforms = [[(number + 0.5) / 800 for number in range(800)]]
    assert choose(logits, uniforms, Decoding(1, min_p=0.4))[0].bincount().tolist() == [500, 300]


def test_the_repetition_penalty_gives_transformers_tokens(policy, model):
    ours = sample(policy, PROMPTS, range(3), Decoding(40, temperature=0, repetition_penalty=1.5))
    assert ours != sample(policy, PROMPTS, range(3), Decoding(40, temperature=0))
    stock = AutoModelForCausalLM.from_pretrained(model)
    for prompt, ids in zip(PROMPTS, ours, strict=True):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, repetition_penalty=1.5)
        assert ids == expected[0, len(prompt) :].tolist()


def test_a_reply_ends_with_the_token_that_completes_a_stop_string(policy):
    decode = policy.encoder.tokenizer.decode
    whole = sample(policy, PROMPTS, range(3), Decoding(24))
    stops = (decode(whole[0][3:7])[1:-1], decode(whole[1][10:13]))  # one begins and ends inside tokens
    stopped = sample(policy, PROMPTS, range(3), Decoding(24, stop_strings=stops))
    for ids, uncut in zip(stopped, whole, strict=True):
        with_one = [end for end in range(len(uncut)) if any(stop in decode(uncut[:end]) for stop in stops)]
        assert ids == uncut[: min(with_one, default=None)]
    assert len(stopped[0]) <= 7 and len(stopped[1]) <= 13 < len(stopped[2])


def test_vllm_gets_the_settings_and_tokens_past_a_stop_string_are_dropped(model):
    base, asked = load_base(model, DEVICE, "fp32"), []
    ids = base.encoder.tokenizer.encode("one week; two weeks", add_special_tokens=False)

    class StandIn(VllmSampler):
        def sync(self):
            pass

        def generate(self, prompts, settings):
            asked.extend(settings)
            return [ids], [[[-1.0]] * len(ids)]

    decoding = Decoding(32, min_p=0.1, repetition_penalty=1.2, stop_strings=("k;",))
    (drawn,) = StandIn(tiny_config(model), base, lambda: 0)([[0]], [0], decoding, None)
    assert base.encoder.tokenizer.decode(drawn.ids) == "one week;" and len(drawn.logprobs) == len(drawn.ids)
    assert [asked[0][name] for name in ("min_p", "repetition_penalty", "stop")] == [0.1, 1.2, ["k;"]]


def test_in_a_run_a_reply_that_met_a_stop_string_counts_as_finished(model, store, spaces_env):
    settings = {"stop_strings": ["e", "t"], "min_p": 0.01, "repetition_penalty": 1.1}
    own = {f"sampling__{name}": value for name, value in settings.items()}
    run = train_here(store, tiny_config(model, env__name="spaces", train__mask_truncated_completions=True, **own))
    replies = [each["replies"][0] for group in step_rollouts(run)["groups"] for each in group["rollouts"]]
    stopped = [reply for reply in replies if {"e", "t"} & set(reply["text"])]
    assert stopped and all(reply["finished"] for reply in stopped)
    assert min(reply["token_count"] for reply in stopped) < 8 and run.metrics()[-1]["grad_norm"] > 0


def test_a_task_keeps_the_runs_stop_strings_and_may_have_its_own_penalty(model):
    by_task = {"long": {"repetition_penalty": 1.3}}
    config = tiny_config(model, sampling__stop_strings='["\\n\\n"]', sampling__by_task=by_task)
    own = Decoding.of(config.sampling).for_task("long")
    assert (own.stop_strings, own.repetition_penalty) == (("\n\n",), 1.3)


@pytest.mark.parametrize("strings", [[""], ["a" * 101], list("abcdefghijklmnopq"), "</answer>"])
def test_unusable_stop_strings_are_refused(strings, model):
    with pytest.raises(ConfigError, match=r"sampling\.stop_strings"):
        tiny_config(model, sampling__stop_strings=strings)
