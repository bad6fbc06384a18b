"""Splitting a step into equal micro-batches that fit in memory.

Several of the losses normalise by micro-batch, so the split is fixed at launch, from the machine's
total memory and never from what happens to be free.
"""

from contextlib import closing
from typing import NamedTuple

from grpo_lab.config.backends import chosen_parallelism, chosen_sampler, process_count, world_size
from grpo_lab.config.run_config import RunConfig
from grpo_lab.models.devices import total_memory
from grpo_lab.models.policy import Policy
from grpo_lab.rollouts.task import Task

MEMORY_SHARE = 0.5  # of what the weights leave; the rest is for sampling, Chat and the estimate's error
CPU_ACTIVATION_BYTES = 2 * 2**30  # a CPU gains no speed from larger batches
PROMPTS_MEASURED = 32


class MemoryPlan(NamedTuple):
    prompts_per_micro_batch: int
    micro_batches: int
    gradient_checkpointing: bool


def plan_memory(policy: Policy, task: Task, prompts: int, samples: int) -> MemoryPlan:
    """For the stage with the longest rollouts."""
    env, config = task.env, task.config
    horizons = [task.span(stage).horizon for stage in (*config.stages_to_run, None)]
    turns = max(min(horizon or env.usual_turns, env.usual_turns) for horizon in horizons)
    prompt_tokens = 0
    for index in range(min(PROMPTS_MEASURED, env.train_size)):
        with closing(env.replay(env.problem("train", index))) as episode:
            prompt_tokens = max(prompt_tokens, len(policy.encoder.encode_prompt(episode.observe())))
    # A later turn is taken to add a reply and as much again as the opening prompt.
    own_tokens = turns * config.sampling.max_completion_length + (turns - 1) * prompt_tokens
    group_tokens = prompt_tokens * (1 if policy.fast else samples) + samples * own_tokens
    group_bytes = group_tokens * activation_bytes_per_token(policy)

    room = MEMORY_SHARE * (_own_memory(policy, config) - held_bytes(policy, config))
    budget = min(room, CPU_ACTIVATION_BYTES) if policy.device.type == "cpu" else room
    fitting = [size for size in range(1, prompts + 1) if prompts % size == 0 and size * group_bytes <= budget]
    size = max(fitting, default=1)
    checkpointing = {"on": True, "off": False, "auto": group_bytes > room}[config.gradient_checkpointing]
    return MemoryPlan(size, prompts // size, checkpointing)


def held_bytes(policy: Policy, config: RunConfig) -> int:
    """All but activations, on one rank."""
    weights = policy.transformer.get_memory_footprint()
    trained = 4 * sum(weight.numel() for weight in policy.trained_model.parameters() if weight.requires_grad)
    if not policy.master:  # the adapter's gradients, two moments and reference; Unsloth's base is beside ours
        return weights * (1 + (config.backend.trainer == "unsloth")) + 4 * trained
    if chosen_parallelism(config) == "fsdp":  # a micro-batch's gradients are whole until they are scattered
        return 4 * weights + 4 * trained // world_size(config)
    return 3 * weights + 4 * trained  # the base and the reference beside the working copy


def _own_memory(policy: Policy, config: RunConfig) -> float:
    total = total_memory(policy.device)
    if policy.device.type == "cpu":
        return total / process_count(config)
    has_vllm = chosen_sampler(config) == "vllm" and not config.backend.vllm_url
    return total * (1 - config.backend.vllm_memory * has_vllm)


def activation_bytes_per_token(policy: Policy) -> int:
    config = policy.transformer.config.get_text_config()
    mlp_width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    values = config.num_hidden_layers * (12 * config.hidden_size + 4 * mlp_width)
    logits = 0 if policy.fast else config.vocab_size
    return (values + logits) * policy.transformer.dtype.itemsize
