"""Answers to the inference process's requests. Torch is imported only when one needs a model."""

from collections.abc import Callable
from typing import Any

from engine.config import Eval
from engine.envs.contract import Episode, Outcome, Problem, Reply, prompt_text
from engine.envs.registry import make_environment
from engine.errors import InputError
from engine.evaluation.held_out import HeldOut
from engine.inference.messages import (
    ChatRequest,
    ModelChoice,
    PlayRequest,
    Request,
    SamplePromptRequest,
    Scene,
    Scripted,
)
from engine.models.decoding import Decoding
from engine.rollouts.collector import Actor, collect
from engine.rollouts.scripted import fixed_actor, scripted_actor

Send = Callable[[Any], None]


def handle(request: Request, training: bool, send: Send) -> None:
    match request:
        case ChatRequest():
            _chat(request, training, send)
        case PlayRequest():
            _play(request, training, send)
        case SamplePromptRequest(config, index):
            env = make_environment(config.env)
            send(prompt_text(env.replay(env.problem("validation", index)).observe()))


def _chat(request: ChatRequest, training: bool, send: Send) -> None:
    from engine.inference.resident import policy_for
    from engine.models.sampler import sample

    policy = policy_for(request.choice, training)
    prompt = policy.encoder.encode_prompt(request.messages)
    sample(
        policy,
        [prompt],
        [request.seed],
        request.decoding,
        lambda rows: send(policy.encoder.decode_reply(rows[0])),
    )


def _play(request: PlayRequest, training: bool, send: Send) -> None:
    env = make_environment(request.config.env)
    seed, history = env.problem("validation", request.episode).seed, request.history
    episode = env.replay(Problem(seed, history))
    send(_scene(episode, None))
    if request.player is None:
        return
    actor = _actor(request, request.player, training)
    while not episode.done and len(history) - len(request.history) != request.steps:
        (rollout,) = collect(env, [Problem(seed, history)], actor, seed=seed)[0].rollouts
        (turn,) = rollout.turns
        episode, history = rollout.episode, (*history, turn.response.reply)
        send(_scene(episode, (turn.response.reply, turn.outcome)))


def _actor(request: PlayRequest, player: ModelChoice | Scripted | Reply, training: bool) -> Actor:
    config = request.config
    if isinstance(player, Reply):
        return fixed_actor(player)
    if isinstance(player, ModelChoice):
        from engine.inference.resident import policy_for
        from engine.rollouts.model_actor import model_actor

        return model_actor(policy_for(player, training), Decoding.of(config.sampling, request.greedy))
    if player.name != "constant":
        return scripted_actor(make_environment(config.env).scripted_policies()[player.name])
    constant = HeldOut(config.model_copy(update={"eval": Eval(split="validation")})).best_constant()
    if constant is None:
        raise InputError("This environment has no constant reply.")
    return fixed_actor(Reply(str(constant.score.reply)))


def _scene(episode: Episode, turn: tuple[Reply, Outcome] | None) -> Scene:
    prompt = None if episode.done else prompt_text(episode.observe())
    return Scene(turn, prompt, episode.picture(reveal=False), episode.picture(reveal=True))
