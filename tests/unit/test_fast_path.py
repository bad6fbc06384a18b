"""The shared-prefix sampler and forward give the plain libraries' numbers."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from scipy.stats import chi2_contingency, chisquare
from transformers import AutoModelForCausalLM

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.models import logprobs, sampler
from grpo_lab.models.adapters import save_adapter, with_adapter
from grpo_lab.models.fast import compiling, decoder, graphed_decoder, projection, tree_attention
from grpo_lab.models.fast.attention import MODEL_TYPES
from grpo_lab.models.fast.prefix_cache import PrefixCache, ReferencePrefixCache, caching_prompts_for_loss
from grpo_lab.models.fast.prefix_tree import build_tree, common_prefix_length
from grpo_lab.models.fast.tree_attention import attend_by_fused_kernel
from grpo_lab.models.loading import load_base
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.sampler import choose, sample
from tests.support.draws import assert_drawn_from
from tests.support.tiny import DEVICE, nudge, save_model, with_random_adapter

CASES = [*((name, {}, True) for name in MODEL_TYPES), ("mistral", {"sliding_window": 16}, False)]


def tokens(rng, count):
    return [rng.randrange(3, 400) for _ in range(count)]


def ragged_prompts():
    """A shared opening longer than a block, a prompt that opens another, a repeat, and a 5-token stranger."""
    rng = Random(0)
    opening = tokens(rng, 140)
    long = opening + tokens(rng, 150)
    return [long, long, opening + tokens(rng, 9), opening, tokens(rng, 5), opening + tokens(rng, 50)]


def taken_gradient(model):
    gradient = torch.cat([weight.grad.flatten().cpu() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return gradient


@contextmanager
def counting_tokens(policy):
    """Of each pass through the model."""
    seen = []
    with policy.transformer.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    ):
        yield seen


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case[0] + ("" if case[2] else "-plain"))
def pair(request, tmp_path_factory):
    """Our policy, and the same weights loaded by transformers and PEFT alone."""
    model_type, settings, fast = request.param
    folder = tmp_path_factory.mktemp(model_type)
    name = save_model(folder / "base", model_type, stop_often=True, **settings)
    policy = with_random_adapter(load_base(name, DEVICE, "fp32"))
    assert policy.fast == fast
    save_adapter(policy.model, folder / "adapter")
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name), folder / "adapter", is_trainable=True)
    return policy, stock.eval()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8))
def test_tree_holds_each_prefix_once_and_knows_its_ancestors(rows):
    tree = build_tree(rows)
    assert len(tree.tokens) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    assert common_prefix_length(rows) == len(set.intersection(*map(set, tree.paths)))
    for row, path in zip(rows, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == row
        assert tree.positions[path].tolist() == list(range(len(row)))
        assert tree.ancestors(path[-1]).tolist() == path[:-1].tolist()


def test_a_batch_gives_each_rows_own_logprobs_and_gradients(pair, monkeypatch):
    for budget in ("CPU_CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(logprobs, budget, 450 * 16)
    monkeypatch.setattr(tree_attention, "GPU_BLOCK", tree_attention.CPU_BLOCK)
    policy, stock = pair
    prompts, rng = ragged_prompts(), Random(1)
    completions = [tokens(rng, count) for count in (30, 1, 7, 140, 4, 2)]
    completions[1] = [*completions[0][:5], 9]
    ours, entropies = completion_logprobs(policy, prompts, completions, temperature=0.7, entropy_grad=True)
    (ours.sum() + entropies.sum()).backward()
    ours, entropies = ours.cpu(), entropies.cpu()

    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        logits = stock(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        alone = torch.distributions.Categorical(logits=logits / 0.7)
        expected = alone.log_prob(torch.tensor(completion))
        torch.testing.assert_close(ours[row, : len(completion)], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(entropies[row, : len(completion)], alone.entropy(), atol=1e-4, rtol=0)
        assert not ours[row, len(completion) :].any()
        (expected.sum() + alone.entropy().sum()).backward()
    got, wanted = taken_gradient(policy.model), taken_gradient(stock)
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("rows", "max_masked"),
    [(slice(None), 0), (slice(4), 0), (slice(None), 10**6), (slice(1), 0)],
    ids=["no trunk", "trunk", "pooled", "alone"],
)
def test_greedy_samples_are_transformers_likeliest_tokens(pair, rows, max_masked, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_MASKED", max_masked)
    policy, stock = pair
    prompts = ragged_prompts()[rows]
    job = (prompts, range(len(prompts)), Decoding(24, temperature=0))
    assert_drawn_from(stock, sample(policy, *job), *job)


@pytest.fixture(scope="module")
def policy(model):
    return with_random_adapter(load_base(model, DEVICE, "fp32"))


def test_long_ragged_samples_are_the_same_alone_in_small_batches_and_on_the_plain_path(policy, monkeypatch):
    prompts = [prompt for prompt in ragged_prompts() for _ in range(3)]
    seeds, decoding = range(len(prompts)), Decoding(150)
    monkeypatch.setattr(graphed_decoder, "FIRST_CAPACITY", 32)
    together = sample(policy, prompts, seeds, decoding)
    lengths = set(map(len, together))
    assert 150 in lengths and len(lengths) > 3  # rows end at different times, and the cache has to grow
    plain = sample(replace(policy, plain_reason="asked for"), prompts, seeds, decoding)
    alone = sample(policy, [prompts[7]], [7], decoding)
    monkeypatch.setattr(sampler, "MAX_ROWS", 4)
    in_small_batches = sample(policy, prompts, seeds, decoding)
    for completions in (together, plain, in_small_batches):
        assert_drawn_from(policy.model, completions, prompts, seeds, decoding)
    assert_drawn_from(policy.model, alone, [prompts[7]], [7], decoding)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_check_of_draws_refuses_another_token_and_an_early_end(policy, temperature):
    job = ([[0, 50, 60]], [0], Decoding(5, temperature))
    (drawn,) = sample(policy, *job)
    assert_drawn_from(policy.model, [drawn], *job)
    for wrong in ([*drawn[:-1], drawn[-1] + 1], drawn[:-1]):
        with pytest.raises(AssertionError, match="row 0"):
            assert_drawn_from(policy.model, [wrong], *job)


def test_threads_that_sample_at_once_get_what_each_would_alone(policy):
    def draw(seed):
        return sample(policy, ragged_prompts()[seed % 3 :], range(seed, seed + 6 - seed % 3), Decoding(20))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(draw, range(8))) == list(map(draw, range(8)))


def test_samples_in_a_group_are_independent_draws_from_the_model(policy):
    prompt, decoding = [0, 50, 60], Decoding(2, top_k=3)
    draws = sample(policy, [prompt] * 3000, range(3000), decoding)
    top = policy.model(torch.tensor([prompt], device=DEVICE)).logits[0, -1].detach().cpu().double().topk(3)
    firsts, order = [draw[0] for draw in draws], top.indices.tolist()
    assert chisquare([firsts.count(token) for token in order], top.values.softmax(0) * 3000).pvalue > 0.001
    neighbours = Counter(zip(firsts[::2], firsts[1::2], strict=True))
    assert chi2_contingency([[neighbours[a, b] for b in order] for a in order]).pvalue > 0.001
    assert len({draw[1] for draw in draws if draw[0] == order[0]}) == 3  # each token gets a fresh number


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-53])
def test_a_filtered_token_is_never_chosen(uniform):
    logits = torch.tensor([[-5.0, 3.0, 3.1, -5.0]])
    assert choose(logits, [[uniform]], Decoding(1, top_p=0.9)).item() in (1, 2)


def test_each_distinct_prefix_goes_through_the_model_once(policy):
    opening = list(range(10, 110))
    prompts = [[*opening, 200, 201]] * 8 + [[*opening, 300]] * 8
    with counting_tokens(policy) as seen:
        sample(policy, prompts, range(16), Decoding(1))
        completion_logprobs(policy, prompts, [[row + 5, 1] for row in range(16)])
    assert seen == [103, 103 + 16]


def test_rows_are_decoded_as_one_until_their_tokens_differ(policy):
    with counting_tokens(policy) as seen:
        rows = sample(policy, [[0, 50, 60]] * 32, range(32), Decoding(4, top_k=2))
    assert seen == [3, *(len({tuple(row[:length]) for row in rows if len(row) > length}) for length in (1, 2, 3))]
    assert seen[-1] <= 8


@pytest.mark.parametrize("max_masked", [0, 10**6], ids=["stems", "pooled"])
def test_a_gpus_way_through_the_code_gives_a_cpus_samples_and_gradients(model, max_masked, monkeypatch):
    """On a CPU, so a step is run again where a GPU would replay it."""

    def two_turns(policy):
        prompts, cache = [prompt for prompt in ragged_prompts() for _ in range(3)], PrefixCache()
        first = sample(policy, prompts, range(18), Decoding(10), cache=cache)
        assert_drawn_from(on_a_cpu.model, first, prompts, range(18), Decoding(10))
        cache.end_turn()
        prompts = [[*prompt, *reply, 9] for prompt, reply in zip(prompts, first, strict=True)]
        second = sample(policy, prompts, range(18), Decoding(80), cache=cache)
        assert_drawn_from(on_a_cpu.model, second, prompts, range(18), Decoding(80))
        assert len(set(map(len, second))) > 2
        return prompts, second

    def gradient_of(policy, prompts, completions):
        completion_logprobs(policy, prompts, completions)[0].sum().backward()
        return taken_gradient(policy.model)

    on_a_cpu = with_random_adapter(load_base(model, "cpu", "fp32"))
    last_turn = two_turns(on_a_cpu)
    gradient = gradient_of(on_a_cpu, *last_turn)
    monkeypatch.setattr(decoder, "MAX_MASKED", max_masked)
    monkeypatch.setattr(projection, "PACKED_MEMORY_SHARE", 0)
    monkeypatch.setattr(sampler, "is_worth_recording", lambda *_: True)
    monkeypatch.setattr(graphed_decoder, "FIRST_CAPACITY", 32)
    monkeypatch.setattr(graphed_decoder.GraphedDecoder, "_record", lambda self: SimpleNamespace(replay=self._step))
    monkeypatch.setattr(tree_attention, "attend_in_blocks", lambda *args: attend_by_fused_kernel(*args[:-1]))
    as_on_a_gpu = with_random_adapter(load_base(model, "cpu", "fp32"))
    two_turns(as_on_a_gpu)
    other = gradient_of(as_on_a_gpu, *last_turn)
    assert (other - gradient).norm() < 1e-4 * gradient.norm()


def test_prompts_kept_from_sampling_give_the_same_gradients_without_running_again(policy):
    prompts = ragged_prompts()
    with caching_prompts_for_loss() as kept:
        completions = sample(policy, prompts, range(6), Decoding(10))
    gradients = []
    with counting_tokens(policy) as seen:
        for cache in (kept, None):
            completion_logprobs(policy, prompts, completions, cache=cache)[0].sum().backward()
            gradients.append(taken_gradient(policy.model))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()
    assert seen[0] <= 6 * 10 and seen[1] > 350


@torch.no_grad()
def test_a_kept_opening_serves_other_prompts_whether_or_not_they_share_it(policy):
    prompts = ragged_prompts()
    completions = [tokens(Random(row), 3) for row in range(6)]
    cache = ReferencePrefixCache().of(policy, prompts[1:3])
    with counting_tokens(policy) as seen:
        kept, fresh = (completion_logprobs(policy, prompts, completions, cache=each)[0] for each in (cache, None))
    torch.testing.assert_close(kept, fresh, atol=1e-4, rtol=0)
    assert seen[1] - seen[0] == 128


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["k_proj", "up_proj", "lm_head"]}, {"use_dora": True}, {"rank_pattern": {"v_proj": 2}}],
    ids=["some layers", "DoRA", "mixed ranks"],
)
def test_other_peoples_adapters_give_pefts_numbers(model, tmp_path, settings):
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(task_type="CAUSAL_LM", **settings))
    nudge(stock, 0)
    stock.save_pretrained(tmp_path, save_embedding_layers=False)
    prompt, completion = tokens(Random(0), 20), tokens(Random(1), 5)
    ours = completion_logprobs(with_adapter(load_base(model, DEVICE, "fp32"), tmp_path), [prompt], [completion])[0]
    expected = stock(torch.tensor([prompt + completion])).logits[0, 19:-1].log_softmax(1)[range(5), completion]
    torch.testing.assert_close(ours[0].cpu(), expected, atol=1e-4, rtol=0)


def test_a_pickled_adapter_is_refused(policy, model, tmp_path):
    policy.model.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(InputError, match="is a pickle"):
        with_adapter(load_base(model, DEVICE, "fp32"), tmp_path)


@torch.no_grad()
def test_bf16_is_as_exact_as_transformers_with_attention_scores_in_the_thousands(tmp_path):
    """Qwen2's first layer has such scores, from large biases where positions turn slowest."""
    name = save_model(tmp_path, "qwen2", initializer_range=0.1, rope_parameters={"rope_theta": 1e12})
    exact = AutoModelForCausalLM.from_pretrained(name).bfloat16().float()
    attention = exact.model.layers[0].self_attn
    for linear in (attention.q_proj, attention.k_proj):
        linear.bias.view(-1, 16)[:, 7], linear.weight.view(-1, 16, 64)[:, 7] = 128, 0
    exact.save_pretrained(name)
    prompt, completion = tokens(Random(0), 20), tokens(Random(1), 200)

    def stock(model):
        logits = model(torch.tensor([prompt + completion])).logits[0, 19:-1]
        return logits.float().log_softmax(1)[range(200), completion]

    wanted, rounded = stock(exact), stock(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))
    policy = load_base(name, DEVICE, "bf16")
    ours = completion_logprobs(policy, [prompt], [completion])[0][0].cpu()
    assert (ours - wanted).norm() < 2 * (rounded - wanted).norm()
    greedy = sample(policy, [prompt], [0], Decoding(40, temperature=0))[0]
    probabilities = exact(torch.tensor([prompt + greedy])).logits[0, 19:-1]
    assert (probabilities.max(1).values - probabilities[range(len(greedy)), greedy]).max() < 0.1


def test_compiling_changes_no_sample(policy, monkeypatch):
    """Kernels take a CPU a minute to build, so there the code is only traced, unless TEST_KERNELS is set."""
    if DEVICE == "cpu" and "TEST_KERNELS" not in os.environ:
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="eager", fullgraph=True))
    job = (ragged_prompts(), range(6), Decoding(10))
    monkeypatch.setattr(compiling, "_is_on", True)
    assert_drawn_from(policy.model, sample(policy, *job), *job)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3
