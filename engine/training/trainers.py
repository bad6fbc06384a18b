"""Making a stage's trainer, in the same way on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from engine.backends.support import chosen_sampler
from engine.backends.team import Team
from engine.backends.unsloth_policy import UnslothSampler, load_with_unsloth
from engine.backends.vllm_sampler import attach_vllm
from engine.errors import Stopped
from engine.models.adapters import with_adapter, with_new_adapter
from engine.models.all_weights import load_like, with_all_weights
from engine.models.loading import load_for_run
from engine.models.policy import Policy
from engine.runs.choices import ModelChoice, choose
from engine.runs.run import Run, Stage
from engine.training.actors import Actors
from engine.training.batches import BatchSource
from engine.training.memory_plan import MemoryPlan
from engine.training.schedule import Schedule
from engine.training.stage import latest_checkpoint
from engine.training.trainer import GrpoTrainer
from engine.training.warm_start import WarmStartTrainer


class Orders(NamedTuple):
    stage: Stage
    plan: MemoryPlan
    steps: int


def policy_of(base: Policy, choice: ModelChoice) -> Policy:
    if choice.adapter:
        return with_adapter(base, choice.adapter)
    return base if choice.model == base.model.name_or_path else load_like(base, choice.model)


def first_policy(run: Run, base: Policy, team: Team) -> Policy:
    """Before any warm start."""
    config = run.config
    if config.adapter:
        policy = with_adapter(base, config.adapter, trainable=True, check_base=config.check_adapter_base)
    else:
        policy = with_new_adapter(base, config.lora, config.seed)
    if not config.lora.all_weights:
        return policy
    is_the_base = not (config.adapter or config.warm_start.steps)
    return base if is_the_base else with_all_weights(base, config.model, config.adapter, team.shards)


def grpo_policy(run: Run, base: Policy, team: Team) -> Policy:
    """Always from the start, which is the reference; a resume then loads its checkpoint over it."""
    if run.config.backend.trainer == "unsloth":
        return load_with_unsloth(run, base)
    if run.config.lora.all_weights:
        return with_all_weights(base, choose(run, "start").model, sharded=team.shards)
    return with_adapter(base, run.start_adapter, trainable=True)


def grpo_trainer(
    run: Run, base: Policy, actors: Actors, source: BatchSource | None, plan: MemoryPlan, schedule: Schedule
) -> GrpoTrainer:
    config = run.config
    reference = policy_of(base, choose(run, "start")) if config.lora.all_weights and config.train.beta else None
    trainer = GrpoTrainer(run, actors.policy, source, plan, schedule, reference, actors.team)
    trainer.before_update = actors.end_episodes
    if chosen_sampler(config) == "vllm":
        if config.backend.trainer == "unsloth":
            actors.sampler = UnslothSampler(run, actors.policy, lambda: trainer.state.global_step)
        else:
            attach_vllm(actors, config, trainer.accelerator, lambda: trainer.state.global_step)
    return trainer


@contextmanager
def with_followers(team: Team, orders: Orders) -> Iterator[None]:
    """They make their trainers while the leader makes its own inside the block."""
    team.tell_all(orders)
    yield
    team.tell_all(None)
    team.services.clear()


def follow(run: Run, team: Team) -> None:
    base = load_for_run(run)
    while True:
        with suppress(Stopped):
            _follow_stage(run, base, team, *team.listen())
        team.services.clear()


def _follow_stage(run: Run, base: Policy, team: Team, stage: Stage, plan: MemoryPlan, steps: int) -> None:
    trainer: GrpoTrainer | WarmStartTrainer
    if stage == "grpo":
        actors = Actors(grpo_policy(run, base, team), run.config.sampling, team)
        trainer = grpo_trainer(run, base, actors, None, plan, Schedule(steps))
    else:
        trainer = WarmStartTrainer(run, first_policy(run, base, team), None, plan, Schedule(steps), team)
    trainer.train(latest_checkpoint(run, stage)[1])
