"""The look itself, on training problems alone. Nothing is kept."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean, pstdev

import numpy as np

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Decoding
from grpo_lab.config.validation import check_environment
from grpo_lab.core.errors import blaming
from grpo_lab.diagnosis.planner.look import Look
from grpo_lab.envs.contract import Problem
from grpo_lab.models.adapters import with_adapter, with_new_adapter
from grpo_lab.models.download import download_model, work_offline
from grpo_lab.models.fast.prefix_tree import build_tree
from grpo_lab.models.loading import check_stored_quantization, load_base, needs_four_bits
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.collector import Actor, Group, Request, Response, collect, scripted_actor
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.status import Progress
from grpo_lab.training.curriculum import problems_for_step
from grpo_lab.training.losses import TrainingRow
from grpo_lab.training.metrics import group_totals, without_signal
from grpo_lab.training.sft import Sft

DEMONSTRATIONS_READ = 2000
EPISODES_READ = 32  # each is played to its end
LENGTH_PERCENTILE = 99.5
BETTER_PERCENTILE = 85  # by reward
USUAL_PERCENTILE = 75  # by length, among those
SHORTER_LIMITS = (32, 64)
REWARD_TOLERANCE = 0.5  # in deviations of the reward
TIMED_TOKENS = 384
GROUPS, SAMPLES = 8, 6
SEARCH_SECONDS = 20  # for a first group with signal
MOST_GROUPS = 64
TIMED_PROBLEMS = 32


def measure(config: RunConfig, report: Callable[[Progress], None], import_seconds: float) -> Look:
    model, adapter = (_fetch(config, key, report) for key in ("model", "adapter"))
    report(Progress(phase="loading"))
    began = time.perf_counter()
    with closing(Task(config)) as task:
        check_environment(config, task.prepare().env)
        policy = _load(config, str(model), adapter)
        loading_seconds = import_seconds + time.perf_counter() - began

        report(Progress(phase="timing"))
        env, demonstrations = task.env, _demonstrated_problems(task)
        sft = Sft(config, policy, 1, task) if demonstrations else None
        turns = [sft.demonstrate(problem) for problem in demonstrations] if sft else []
        lengths = [row.loss_tokens for rows in turns for row in rows]
        longest = int(np.percentile(lengths, LENGTH_PERCENTILE, method="higher")) if lengths else None
        demonstration_seconds = _time_training(policy, turns) if lengths else 0.0

        report(Progress(phase="sampling"))
        actor = model_actor(policy, Decoding.of(config.sampling))
        problems = problems_for_step(env, range(env.train_size), 0, "look", 0, MOST_GROUPS)
        problems = [task.span().start_of(problem) for problem in problems]
        if lengths:
            groups, seconds = _sample(task, actor, problems[:TIMED_PROBLEMS], 1)
        else:
            groups, seconds = _search_for_signal(task, actor, problems)

        totals = _totals(task, groups)
        responses = [[turn.response for turn in rollout.turns] for group in groups for rollout in group.rollouts]
        bar = np.percentile(totals, BETTER_PERCENTILE, method="higher")
        better = [each for own, total in zip(responses, totals, strict=True) if total >= bar for each in own]
        shown = None
        if lengths:
            teacher = scripted_actor(lambda episode, _: env.demonstration(episode) or "")
            shown = fmean(_totals(task, _sample(task, teacher, demonstrations[:TIMED_PROBLEMS], 1)[0]))
        return Look(
            model_width=policy.transformer.config.get_text_config().hidden_size,
            train_size=env.train_size,
            validation_size=env.held_out_size("validation"),
            test_size=env.held_out_size("test"),
            demonstration_tokens=longest,
            demonstration_reward=shown,
            reward=fmean(totals),
            groups=len(groups),
            groups_with_signal=0 if lengths else without_signal(groups, task.weights).count(False),
            reply_tokens=round(np.percentile([len(each.completion_ids) for each in better], USUAL_PERCENTILE)),
            enough_tokens=None if lengths else _enough_tokens(task, groups),
            cut_off_share=fmean(not each.reply.finished for each in better),
            loading_seconds=loading_seconds,
            demonstration_seconds=demonstration_seconds,
            rollout_seconds=seconds / len(totals),
        )


def _fetch(config: RunConfig, key: str, report: Callable[[Progress], None]) -> str | None:
    """Its folder."""
    source = getattr(config, key)
    if source is None or Path(source).is_absolute():
        return source

    def show(done: int, total: int) -> None:
        report(Progress(phase="downloading", done=done, total=total))

    with blaming(key):
        download = download_model(source, show, getattr(config, f"{key}_revision"))
    if download.hub_is_dead:
        work_offline()
    return str(download.folder)


def _load(config: RunConfig, model: str, adapter: str | None) -> Policy:
    check_stored_quantization(config)
    quantization: str = config.quantization
    if quantization == "auto":
        quantization = "4bit" if needs_four_bits(config) else "none"
    base = load_base(model, config.device, config.precision, quantization).with_template(config.env.template_arguments)
    return with_adapter(base, adapter, trainable=True) if adapter else with_new_adapter(base, config.lora, config.seed)


def _demonstrated_problems(task: Task) -> list[Problem]:
    env, pool = task.env, task.env.demonstrated()
    if not pool:
        return []
    most = DEMONSTRATIONS_READ if task.config.env.name == "dataset" else EPISODES_READ
    return problems_for_step(env, pool, 0, "look", 0, min(most, len(pool)))


def _time_training(policy: Policy, demonstrations: Sequence[Sequence[TrainingRow]]) -> float:
    """Seconds for one demonstration in a batch."""
    rows: list[TrainingRow] = []
    count = 0
    for own in demonstrations:
        rows += own
        count += 1
        if rows and len(build_tree([[*row.prompt_ids, *row.completion_ids] for row in rows]).tokens) >= TIMED_TOKENS:
            break
    for batch in (rows[:1], rows):  # the first prepares the weights
        began = time.perf_counter()
        prompts, replies = [row.prompt_ids for row in batch], [row.completion_ids for row in batch]
        loss = completion_logprobs(policy, prompts, replies)[0].sum()
        loss.backward()
        loss.item()  # waits for a GPU
    return (time.perf_counter() - began) / count


def _search_for_signal(task: Task, actor: Actor, problems: Sequence[Problem]) -> tuple[list[Group], float]:
    groups: list[Group] = []
    spent = 0.0
    for start in range(0, len(problems), GROUPS):
        more, seconds = _sample(task, actor, problems[start : start + GROUPS], SAMPLES, seed=start)
        groups, spent = groups + more, spent + seconds
        if spent > SEARCH_SECONDS or not all(without_signal(groups, task.weights)):
            break
    return groups, spent


def _enough_tokens(task: Task, groups: list[Group]) -> int | None:
    """The least shorter limit at which the same samples earn as much and differ as often. No model runs for this."""
    idle = without_signal(groups, task.weights).count(True)
    if idle == len(groups) or task.span().horizon != 1:
        return None
    totals, problems = _totals(task, groups), [group.problem for group in groups]
    least_reward = fmean(totals) - REWARD_TOLERANCE * pstdev(totals)
    responses = [rollout.turns[0].response for group in groups for rollout in group.rollouts]
    for limit in SHORTER_LIMITS:
        if limit >= task.config.sampling.max_completion_length:
            break
        cut, _ = _sample(task, _cutting(task, responses, limit), problems, SAMPLES)
        as_good = fmean(_totals(task, cut)) >= least_reward
        if as_good and without_signal(cut, task.weights).count(True) <= idle + 1 < len(groups):
            return limit
    return None


def _cutting(task: Task, responses: Sequence[Response], limit: int) -> Actor:
    """Gives these responses again, in order, each cut at `limit` tokens."""
    waiting = iter(responses)

    def cut(request: Request) -> Response:
        response = next(waiting)
        ids = response.completion_ids[:limit]
        reply = task.encoder.decode_reply(ids, task.encoder.opening(request.prompt, response.prompt_ids))
        return response._replace(reply=reply, completion_ids=ids)

    return lambda requests: [cut(request) for request in requests]


def _sample(
    task: Task, actor: Actor, problems: Sequence[Problem], samples: int, seed: int = 0
) -> tuple[list[Group], float]:
    began = time.perf_counter()
    groups = collect(task, problems, actor, seed=seed, samples=samples, **task.span()._asdict())
    return groups, time.perf_counter() - began


def _totals(task: Task, groups: Sequence[Group]) -> list[float]:
    return [total for own in group_totals(groups, task.weights) for total in own]
