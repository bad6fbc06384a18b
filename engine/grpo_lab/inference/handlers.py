"""Answers to the inference process's requests. Torch is imported only when one needs a model."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Decoding, Eval
from grpo_lab.config.validation import validate_config
from grpo_lab.core.errors import InputError
from grpo_lab.core.importing import importing
from grpo_lab.core.messages import Reply, as_text, images_of, prompt_text
from grpo_lab.diagnosis.preview import preview
from grpo_lab.envs.contract import Episode, Problem
from grpo_lab.envs.play import Move, moves_of, picture_of
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.inference.messages import (
    BenchRequest,
    ChatRequest,
    EvaluateRequest,
    PlayersRequest,
    PlayRequest,
    PredictRequest,
    PreviewRequest,
    Request,
    SamplePromptRequest,
    Scene,
    Scripted,
)
from grpo_lab.inference.prediction.prompts import prompt_reader
from grpo_lab.rollouts.collector import Actor, Response, Turn, add_group_layers, collect, fixed_actor, scripted_actor
from grpo_lab.rollouts.records import group_record
from grpo_lab.rollouts.task import Span, Task
from grpo_lab.runs.choices import ModelChoice, outside_choice
from grpo_lab.training.advantages import advantages

Send = Callable[[Any], None]
_preparing = threading.Lock()


def handle(request: Request, training: bool, send: Send) -> None:
    match request:
        case ChatRequest():
            _chat(request, training, send)
        case PlayRequest():
            with _shared_task(request.config) as task:
                _play(task, request, training, send)
        case PlayersRequest(config):
            with _shared_task(config) as task:
                send(_players(task))
        case SamplePromptRequest(config, number):
            with _shared_task(config) as task, closing(task.env.replay(_held_out(task, number))) as episode:
                send(episode.observe())
        case PreviewRequest(config):
            for stage in preview(config):
                send(stage)
        case BenchRequest():
            # A fresh task, as the code and the data may have been edited since the last try.
            with closing(Task(validate_config(request.config))) as task:
                send(_bench(task.prepare(quick=True), request, training))
        case EvaluateRequest(comparison):
            with importing("torch"):
                from grpo_lab.evaluation.evaluate import evaluate
                from grpo_lab.inference.resident import policy_for

            evaluate(comparison, lambda choice: policy_for(choice, training), lambda *progress: send(progress))
        case PredictRequest(job):
            read = prompt_reader(job.config, job.table)
            with importing("torch"):
                from grpo_lab.inference.prediction.answering import answer
                from grpo_lab.inference.resident import policy_for

            answer(job, read, policy_for(job.choice, training), send)


@contextmanager
def _shared_task(config: RunConfig) -> Iterator[Task]:
    with _preparing:
        task, lock = _prepared(config.model_dump_json())
    with lock if task.env.max_live else nullcontext():  # two sides take turns at a server with few connections
        yield task


@lru_cache(maxsize=3)
def _prepared(config: str) -> tuple[Task, threading.Lock]:
    task = Task(RunConfig.model_validate_json(config)).prepare()
    weakref.finalize(task, task.env.close)  # once it has left the cache and nobody is playing on it
    return task, threading.Lock()


def _held_out(task: Task, number: int) -> Problem:
    """From validation, which keeps the test unseen; a dataset too small to have any gives training rows."""
    size = task.env.held_out_size("validation")
    if size == 0:
        return task.env.problem("train", number % task.env.train_size)
    return task.env.problem("validation", number % size if size else number)


def _chat(request: ChatRequest, training: bool, send: Send) -> None:
    with importing("torch"):
        from grpo_lab.inference.resident import policy_for
        from grpo_lab.models.sampler import sample

    policy = policy_for(request.choice, training)
    prompt = policy.encoder.encode_prompt(request.prompt)
    opening = policy.encoder.opening(request.prompt, prompt)
    sample(
        policy,
        [prompt],
        [request.seed],
        request.decoding,
        lambda rows: send(policy.encoder.decode_reply(rows[0], opening)),
    )


def _players(task: Task) -> tuple[list[str], str]:
    has_constant = task.env.held_out_size("validation") != 0 and task.env.constant_replies([_held_out(task, 0)])
    return [*(["constant"] if has_constant else []), *task.env.scripted_policies()], task.env.reply_hint


def _play(task: Task, request: PlayRequest, training: bool, send: Send) -> None:
    if request.history and not task.env.repeatable:
        raise InputError("This environment ignores seeds, so it cannot be stepped. Restart, then play to the end.")

    def watch(episode: Episode, turn: Turn | None) -> None:
        prompt, images = None, []
        moves: Sequence[Move] = ()
        if not episode.done:
            seen = episode.observe()
            prompt = prompt_text(seen)
            images = [image.thumbnail() for image in images_of(seen)]
            moves = moves_of(episode)
        played = turn and (turn.response.reply, turn.outcome)
        send(Scene(played, prompt, picture_of(episode, reveal=False), picture_of(episode, reveal=True), moves, images))

    seed = _held_out(task, request.episode).seed
    steps = 0 if request.player is None else request.steps
    actor = _actor(task, request.player or Reply(""), request.greedy, training)
    collect(task, [Problem(seed, request.history)], actor, seed=seed, horizon=steps, watch=watch)


def _bench(task: Task, request: BenchRequest, training: bool) -> tuple[dict[str, Any], dict[str, float], str | None]:
    config, typed = task.config, iter(request.completions)
    problem = task.env.problem("train", request.number % task.env.train_size)
    if request.completions:
        actor: Actor = lambda requests: [Response(Reply(next(typed))) for _ in requests]  # noqa: E731
        samples = len(request.completions)
    else:
        actor = _actor(task, outside_choice(config, config.adapter), False, training)
        samples = config.sampling.num_generations
    span = Span() if request.completions else task.span()
    problem = span.start_of(problem)
    (group,) = collect(task, [problem], actor, seed=request.seed, samples=samples, **span._asdict())
    add_group_layers(task.env, group)
    group_advantages = (
        advantages([group], task.weights, config.train.scale_rewards)[0].tolist() if samples > 1 else [0.0]
    )
    with closing(task.env.replay(problem)) as episode:
        return group_record(group, group_advantages, task.weights), task.weights, as_text(episode.answer) or None


def _actor(task: Task, player: ModelChoice | Scripted | Reply, greedy: bool, training: bool) -> Actor:
    if isinstance(player, Reply):
        return fixed_actor(player)
    if isinstance(player, ModelChoice):
        with importing("torch"):
            from grpo_lab.inference.resident import policy_for
            from grpo_lab.rollouts.model_actor import model_actor

        return model_actor(policy_for(player, training), Decoding.of(task.config.sampling, greedy))
    if player.name != "constant":
        return scripted_actor(task.env.scripted_policies()[player.name])
    held_out = HeldOut(task, Eval(split="validation"), trained_on=frozenset())
    return fixed_actor(Reply(str(held_out.scripted_trial("constant").reply)))
