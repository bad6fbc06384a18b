"""One update's gradients, from our loop and from TRL's trainer on the same samples."""

import torch
from transformers import TrainerCallback

from grpo_lab.distributed.process_group import ProcessGroup
from grpo_lab.rollouts.model_actor import Actors
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.curriculum import Curriculum
from grpo_lab.training.grpo import Grpo
from grpo_lab.training.loop import Loop
from grpo_lab.training.schedule import Schedule
from tests.support.tiny import nudge, task_of


def our_gradients(run, policy, actor, plan):
    """[updates, weights]."""
    loop, captured = our_loop(run, policy, actor, plan), []
    nudge(policy.model, seed=1)  # away from the reference, so that KL has a gradient
    loop.optimizer.register_step_pre_hook(lambda *_: captured.append(flat_gradient(policy.model)))
    loop.train(Reporter(run))
    return torch.stack(captured)


def trls_gradients(trainer):
    captured = []

    class Capture(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            captured.append(flat_gradient(model))

    nudge(trainer.model, seed=1)
    trainer.add_callback(Capture())
    trainer.train()
    return torch.stack(captured)


def flat_gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def our_loop(run, policy, actor, plan):
    schedule = Schedule(run.config.train.max_steps)
    curriculum = Curriculum(run, task_of(run.config), schedule)
    grpo = Grpo(run, Actors(policy, run.config.sampling, ProcessGroup()), plan, curriculum)
    grpo.actor_at = lambda _: actor
    return Loop(run, grpo, plan, schedule, ProcessGroup())
