"""Prompts become the same tokens everywhere, and a reply ends where the model ends it."""

import pytest

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.envs.contract import Problem
from grpo_lab.envs.registry import make_environment
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.inference.handlers import handle
from grpo_lab.inference.messages import ChatRequest
from grpo_lab.models.adapters import with_adapter
from grpo_lab.models.encoding import Encoder
from grpo_lab.models.loading import load_base
from grpo_lab.models.sampler import sample
from grpo_lab.rollouts.collector import collect
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.runs.choices import base_choice, choose
from grpo_lab.training.gradients import Gradients
from grpo_lab.training.losses import TrainingRow, make_batch
from tests.support.tiny import (
    BOS,
    END_OF_TURN,
    EOS,
    TEMPLATE,
    make_tokenizer,
    save_model,
    task_of,
    tiny_config,
    train_here,
    with_random_adapter,
)

MESSAGES = [{"role": "user", "content": "Plan one week."}]


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", "")])
def test_exactly_one_bos_however_the_prompt_arrives(template):
    tokenizer = make_tokenizer(template)
    encoder = Encoder(tokenizer, frozenset())
    templated = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert encoder.encode_prompt(MESSAGES) == encoder.encode_prompt(templated)
    for prompt in (MESSAGES, templated, "Plan one week."):
        ids = encoder.encode_prompt(prompt)
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_model_without_a_chat_template_gets_the_messages_text():
    encoder = Encoder(make_tokenizer(None), frozenset())
    assert encoder.encode_prompt(MESSAGES) == encoder.encode_prompt("Plan one week.\n\n")
    assert encoder.encode_reply("a")[-1] == EOS


def test_a_demonstration_ends_as_the_templates_turns_do(model):
    assert load_base(model, "cpu").encoder.encode_reply("375 sleep")[-1] == END_OF_TURN


def test_chat_sees_the_tokens_that_training_sees(model):
    config, decoding = tiny_config(model), Decoding(12, temperature=0)
    env = make_environment(config.env)
    (group,) = collect(task_of(config), [Problem(0)], model_actor(load_base(model, "cpu", "fp32"), decoding), seed=0)
    streamed = []
    handle(ChatRequest(base_choice(config), env.reset(0).observe(), decoding, 0), False, streamed.append)
    assert streamed[-1] == group.rollouts[0].turns[0].response.reply
    assert [reply.token_count for reply in streamed] == list(range(1, 13))


def test_the_second_end_token_finishes_a_reply_in_training_evaluation_and_chat(rhythm_model, store):
    config = tiny_config(rhythm_model, train__max_steps=1, sampling__temperature=0.1, eval__episodes=10)
    run = train_here(store, config)
    policy = with_adapter(load_base(rhythm_model, "cpu", "fp32"), run.start_adapter)
    messages = make_environment(config.env).reset(0).observe()
    (ids,) = sample(policy, [policy.encoder.encode_prompt(messages)], [0], Decoding(8, 0))
    assert ids[-1] == END_OF_TURN != policy.encoder.tokenizer.eos_token_id
    assert run.metrics()[0]["completions/clipped_ratio"] == 0
    assert stored_evaluation(run).policies["start"].layers["format_valid"] > 0.5  # a cut-off reply scores 0
    streamed = []
    handle(ChatRequest(choose(run, "start"), messages, Decoding(8, 0), 0), False, streamed.append)
    assert streamed[-1].finished and "<|end|>" not in streamed[-1].text


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 16}], ids=["fast", "plain"])
def test_the_checkpoints_sampling_settings_are_ignored(settings, tmp_path):
    opinions = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": list(range(200))}
    neutral, opinionated = (
        load_base(save_model(tmp_path / str(number), "mistral", generation=generation, **settings), "cpu", "fp32")
        for number, generation in enumerate([None, opinions])
    )
    arguments = ([[0, 9, 9]] * 4, range(4), Decoding(16))
    assert sample(opinionated, *arguments) == sample(neutral, *arguments)


def test_the_real_end_token_is_trained_on_and_padding_is_not(model):
    policy = with_random_adapter(load_base(model, "cpu", "fp32"))
    assert policy.encoder.tokenizer.pad_token_id == EOS
    batch = make_batch([TrainingRow([0, 5], [7, EOS]), TrainingRow([0, EOS, 6], [7, 8, 9, EOS])], 1, 6, policy.device)
    assert batch.mask.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    logprobs = Gradients(policy, ProcessGroup(), None, False).fixed_logprobs(policy, batch)
    assert (logprobs != 0).int().tolist() == batch.mask.tolist()


def test_a_prompt_beyond_the_context_is_refused_and_never_cut(model):
    with pytest.raises(InputError, match="context of 1024"):
        sample(load_base(model, "cpu"), [[5] * 1020], [0], Decoding(8))
