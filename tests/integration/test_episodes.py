"""Training on episodes: append-only ids, no turn run twice, discounts, and the end of the context."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import Episode, Layer, Outcome, Problem
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.registered import RegisteredEnvironment
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.models import sampler
from grpo_lab.models.fast import prefix_cache
from grpo_lab.models.loading import load_base
from grpo_lab.rollouts.collector import collect, fixed_actor
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training import gradients
from tests.support.draws import assert_drawn_from
from tests.support.tiny import DEVICE, END_OF_TURN, save_model, task_of, tiny_config, train_here, with_random_adapter

TURNS = 4


class Talk(Episode):
    """A chat that grows, as raw text for an odd seed. Only the first reply matters, and only at the end."""

    def __init__(self, seed):
        self.seed, self.said = seed, []

    @property
    def done(self):
        return len(self.said) == TURNS

    def observe(self):
        messages = [{"role": "user", "content": f"Plan one week. Day {self.seed}"}]
        for number, text in enumerate(self.said):
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": f"Then {number}"}]
        return "\n".join(each["content"] for each in messages) + "\n" if self.seed % 2 else messages

    def step(self, reply):
        self.said.append(reply.text)
        return Outcome({"late": float(self.done and " " in self.said[0]), "each": 1.0}, reply.text)


class Talks(RegisteredEnvironment):
    Options = EnvOptions
    description = ""
    whole_episodes, usual_turns = True, TURNS

    @property
    def layers(self):
        return {"late": Layer(1.0, ""), "each": Layer(0.0, "")}

    def reset(self, seed):
        return Talk(seed)


@pytest.fixture(autouse=True)
def talks(monkeypatch):
    monkeypatch.setitem(ENVIRONMENTS, "talks", Talks)


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "terse", stop_often=True)


@pytest.fixture(scope="module")
def policy(terse):
    return with_random_adapter(load_base(terse, DEVICE, "fp32"))


def play(policy, problems=(0, 1, 2), samples=4, horizon=None, env="talks", **options):
    task = task_of(tiny_config("unused", env__name=env))
    problems = [Problem(each) if isinstance(each, int) else each for each in problems]
    groups = collect(
        task, problems, model_actor(policy, Decoding(10)), seed=0, samples=samples, horizon=horizon, **options
    )
    return [[turn.response for turn in rollout.turns] for group in groups for rollout in group.rollouts]


def test_later_turns_keep_the_sampled_ids_though_their_text_would_encode_differently(policy):
    rollouts, encoder = play(policy), policy.encoder
    for turns in rollouts:
        for earlier, later in pairwise(turns):
            kept = [*earlier.prompt_ids, *earlier.completion_ids[:-1]]
            assert later.prompt_ids[: len(kept)] == kept
    assert any(
        encoder.encode_reply(turn.reply.text)[:-1] != turn.completion_ids[:-1]
        for turn in rollouts[0] + rollouts[1]
        if turn.reply.finished
    )


def test_a_transcript_of_ordinary_text_is_what_the_template_gives(policy):
    talk, encoder, replies = Talk(0), policy.encoder, [Reply("work"), Reply("one week")]
    for reply in replies:
        talk.step(reply)
    cut_off = [replace(replies[0], ids=tuple(encoder.encode_reply("work")[:-1]), finished=False), replies[1]]
    for earlier in (replies, cut_off):
        assert encoder.encode_prompt(talk.observe(), earlier) == encoder.encode_prompt(talk.observe())
    assert encoder.encode_prompt(talk.observe(), replies).count(END_OF_TURN) == 5


def test_only_sampled_tokens_carry_loss(terse, store, monkeypatch):
    real, seen = gradients.completion_logprobs, []
    monkeypatch.setattr(gradients, "completion_logprobs", lambda *given: seen.append(given[1:3]) or real(*given))
    run = train_here(store, tiny_config(terse, env__name="talks", train__max_steps=1, train__beta=0.0))
    ((prompts, completions),) = seen
    turns = [turn for group in step_rollouts(run)["groups"] for each in group["rollouts"] for turn in each["replies"]]
    assert [len(ids) for ids in completions] == [turn["token_count"] for turn in turns] and len(turns) == 8 * TURNS
    assert prompts[1][: len(prompts[0]) + len(completions[0]) - 1] == prompts[0] + completions[0][:-1]
    assert turns[1]["observation"] == "Then 0"


def test_no_token_goes_through_the_model_twice(policy, monkeypatch):
    monkeypatch.setattr(sampler, "is_worth_recording", lambda *_: False)  # no hook sees a CUDA graph's replays
    seen = []
    embeddings = policy.transformer.get_input_embeddings()
    hook = embeddings.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    rollouts = play(policy)
    hook.remove()
    rows = [[*turn.prompt_ids, *turn.completion_ids[:-1]] for turns in rollouts for turn in turns]
    assert sum(seen) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    assert len(seen) <= TURNS * 10  # so the live episodes stepped as one batch


@pytest.mark.parametrize("env", ["talks", "lifestack"])
def test_the_cache_changes_no_sample(env, policy, monkeypatch):
    caches = []

    def checked(policy, *job, cache):
        completions = sampler.sample(policy, *job, cache=cache)
        assert_drawn_from(policy.model, completions, *job)
        caches.append(cache)
        return completions

    monkeypatch.setattr("grpo_lab.rollouts.model_actor.sample", checked)
    play(policy, env=env, horizon=3)
    assert len(caches) == 3 and None not in caches
    play(replace(policy, plain_reason="asked for"), env=env, horizon=3)
    monkeypatch.setattr(sampler, "MAX_ROWS", 5)
    play(policy, env=env, horizon=3)
    monkeypatch.setattr(prefix_cache, "MEMORY_SHARE", 1e-6)
    play(policy, env=env, horizon=3)


@pytest.mark.parametrize("seed", [0, 1], ids=["chat", "raw"])
def test_stepping_as_play_does_builds_the_same_ids(seed, policy):
    (whole,), history = play(policy, [seed], samples=1), ()
    for turn in whole:
        ((stepped,),) = play(policy, [Problem(seed, history)], samples=1, horizon=1)
        assert stepped == turn
        history += (stepped.reply,)


def test_each_layer_has_a_discounted_return_up_to_the_horizon():
    task = task_of(tiny_config("unused", env__name="talks"))
    returns = [
        collect(task, [Problem(0)], fixed_actor(Reply("a b")), seed=0, horizon=horizon, discount=0.5)[0]
        .rollouts[0]
        .layers
        for horizon in (None, 3)
    ]
    assert returns == [{"late": 0.125, "each": 1.875}, {"late": 0, "each": 1.75}]


def test_an_episode_that_outgrows_the_context_ends_and_is_counted(tmp_path, store):
    short = save_model(tmp_path / "short", max_position_embeddings=64)
    run = train_here(store, tiny_config(short, env__name="talks", train__max_steps=2, eval__episodes=4))
    assert run.status().state == "finished"
    assert run.metrics()[0]["episodes/outgrew_context"] > 0 and 1 <= run.metrics()[0]["episodes/mean_turns"] < TURNS
    assert stored_evaluation(run).policies["trained"].figures["episodes_that_outgrew_the_context"] > 0
    with pytest.raises(InputError, match="context of 64"):
        play(load_base(short, "cpu", "fp32"), env="rhythm")


@pytest.mark.parametrize(("mode", "learns"), [("episodes", True), ("decisions", False)])
@pytest.mark.slow
def test_an_action_that_is_rewarded_later_is_learnt_from_episodes_alone(mode, learns, model, store):
    settings = {"train__max_steps": 40, "train__prompts_per_step": 4, "train__beta": 0.0, "train__discount": 0.9}
    config = tiny_config(
        model,
        env__name="talks",
        train__mode=mode,
        sampling__max_completion_length=1,
        sampling__num_generations=8,
        eval__episodes=100,
        eval__mode="episodes",
        **settings,
    )
    evaluation = stored_evaluation(train_here(store, config))
    assert (evaluation.gain.low > 0.2) == learns


def test_a_built_in_world_trains_on_episodes_from_its_replayed_states(rhythm_model, store):
    run = train_here(store, tiny_config(rhythm_model, train__mode="episodes", train__horizon=3, train__max_steps=2))
    groups = step_rollouts(run)["groups"]
    assert any(group["history"] for group in groups) and 2 < run.metrics()[0]["episodes/mean_turns"] <= 3
    assert re.search("Lately: .*\n", groups[0]["rollouts"][0]["replies"][1]["observation"])
